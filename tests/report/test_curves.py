import numpy as np
import pytest

from rayfl.report.loading import open_folder
from rayfl.report.plots import curves, spending
from rayfl.report.plots.series import Series
from rayfl.storage.tables import write_table
from tests.report.support import BASE, copy_of, drawn, legend_of, lines, points, runs_of, tables_of
from tests.support import small


def column(runs, name):
    return np.array([run.rounds[name].to_pylist() for run in runs], float)


def test_a_curve_is_the_mean_of_the_seeds_in_a_band_of_their_range(study):
    (plot,) = drawn(curves.accuracy, study)
    axes, scores = plot.figure.axes[0], 100 * column(runs_of(study, "<script>"), "test/local")
    np.testing.assert_allclose(points(axes, "<script>"), np.c_[[1, 2, 3, 4], scores.mean(axis=0)])
    band = axes.collections[0].get_paths()[0].vertices
    for round, seeds in enumerate(scores.T, 1):
        assert set(band[band[:, 0] == round, 1]) == {seeds.min(), seeds.max()}


def test_methods_that_share_a_stage_share_a_curve_and_the_warmup_is_marked(study):
    (plot,) = drawn(curves.accuracy, study)
    assert legend_of(plot) == ["<script>", "=1+1", "$x$", "_hidden", "warmup ($x$)", "a_b & 5%"]
    (span,) = plot.figure.axes[0].patches
    assert (span.get_x(), span.get_width()) == (0, 2)


def test_bytes_add_up_both_ways(study):
    (plot,) = drawn(spending.against_bytes, study)
    axes, runs = plot.figure.axes[0], runs_of(study, "$x$")
    sent = np.cumsum(column(runs, "bytes_up") + column(runs, "bytes_down"), axis=1).mean(axis=0)
    assert axes.get_xlabel().endswith("(kB)")
    np.testing.assert_allclose(lines(axes, "$x$")[0].get_xdata(), sent / 1000)


def test_a_method_that_sends_nothing_is_a_level_line(study, run):
    local = run(small(BASE, algorithm="local"))
    assert not drawn(spending.against_bytes, local)
    (plot,) = drawn(spending.against_bytes, local, study)
    assert "local, sending nothing" in legend_of(plot)
    level = plot.figure.axes[0].lines[-1].get_ydata()
    assert level == pytest.approx([100 * local.results["local"]["test"]["local"]] * 2)
    (costs,) = tables_of(local)["What the"]
    assert (costs["Sent up"], costs["Sent down"]) == ("0 B", "0 B")


def test_masks_are_drawn_over_the_warmup(study):
    (plot,) = drawn(curves.masks, study)
    names = ("neuron_density", "weight_density", "coverage", "mask_overlap")
    for axes, name in zip(plot.figure.axes, names, strict=True):
        expected = 100 * column(runs_of(study, "$x$"), name).mean(axis=0)[:2]
        np.testing.assert_allclose(points(axes, "$x$"), np.c_[[1, 2], expected])


@pytest.mark.parametrize(
    ("drawing", "name", "scale"),
    [
        (curves.loss, "train_loss", 1),
        (curves.gradient_divergence, "gradient_divergence", 1),
        (curves.features, "test/cosine", 1),
        (curves.own_activation, "test/own_activation", 100),
    ],
)
def test_a_logged_column_is_drawn_as_stored(diagnosed, drawing, name, scale):
    (plot,) = drawn(drawing, diagnosed)
    line = lines(plot.figure.axes[0], "fedper")[0]
    np.testing.assert_allclose(line.get_ydata(), scale * column([diagnosed], name)[0])


def test_an_exploding_loss_is_marked_and_does_not_flatten_the_others(diagnosed, study, tmp_path):
    path, log = copy_of(diagnosed, tmp_path / "run").path, diagnosed.rounds[:3]
    losses = [[1.0, 1e20, np.inf]]
    write_table(
        path / "rounds.parquet", log.set_column(log.column_names.index("train_loss"), "train_loss", losses)
    )
    summary = path / "summary.json"
    summary.write_text(summary.read_text().replace('"finished"', '"diverged"'))
    (plot,) = drawn(curves.loss, open_folder(path), study)
    axes = plot.figure.axes[0]
    ((round, height),) = points(axes, "diverged")
    assert (axes.get_yscale(), round) == ("log", 3)
    assert height < axes.get_ylim()[1] < 1000


def test_seeds_of_unequal_length_are_averaged_where_they_exist():
    series = Series.of([(np.array([1, 2, 3]), np.array([1, np.nan, 5])), (np.array([1]), np.array([3.0]))])
    assert (series.x.tolist(), series.mean.tolist()) == ([1, 3], [2, 5])

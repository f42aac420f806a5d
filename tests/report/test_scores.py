import numpy as np
import pyarrow as pa
import pytest

import rayfl
from rayfl.report.contents import contents_of
from rayfl.report.figures import MethodStyle
from rayfl.report.methods import where
from rayfl.report.plots import clients, curves, diagnostics, label_map, matrix, scores, tsne
from rayfl.storage.tables import write_table
from tests.report.support import METHODS, copy_of, drawn, legend_of, lines, plots_of, points, runs_of


def mean(study, label, column):
    return 100 * np.mean(where(study.results, method=label)[column].to_pylist())


def own(runs, name):
    """Each client's test score, as a mean over the runs."""
    rows = [where(run.clients, method=name, split="test", new=False)["score"].to_numpy() for run in runs]
    return 100 * np.mean(rows, axis=0)


def test_local_vs_global_has_the_tables_means(study):
    plot = drawn(scores.local_vs_global, study)[0]
    assert legend_of(plot) == list(METHODS)[:-1]
    for label in legend_of(plot):
        expected = [(mean(study, label, "test/global"), mean(study, label, "test/local"))]
        np.testing.assert_allclose(points(plot.figure.axes[0], label), expected)


def test_one_shared_model_gets_no_figure_of_personalization(study):
    names = plots_of(runs_of(study, "<script>")[0]).keys()
    assert names == {
        *("worst_tenth", "label_map", "client_scores"),
        *("accuracy_curves", "train_accuracy_curves", "loss_curves", "accuracy_vs_bytes"),
    }


def test_the_intervals_are_the_tables(study):
    plot = plots_of(study)["paired_differences"]
    expected = study.frame()[["difference total low", "difference total high"]].dropna()
    shown = [line.get_xdata() for line in lines(plot.figure.axes[0], "interval")]
    np.testing.assert_allclose(shown, 100 * np.array(expected))


def test_the_worst_tenth_is_the_stored_metric(study):
    (plot,) = drawn(scores.worst_tenth, study)
    expected = [(mean(study, label, "test/worst_tenth"), row) for row, label in enumerate(list(METHODS)[:-1])]
    np.testing.assert_allclose(points(plot.figure.axes[0], "worst_tenth"), expected)


def test_gains_are_paired_by_client(study):
    (plot,) = drawn(clients.gains, study)
    shared = own(runs_of(study, "<script>"), "fedavg")
    for axes, (label, name) in zip(plot.figure.axes, (("a_b & 5%", "ft"), ("=1+1", "fedper")), strict=True):
        change = own(runs_of(study, label), name) - shared
        assert (axes.get_title(), axes.texts[0].get_text()) == (label, "against <script>")
        np.testing.assert_allclose(axes.patches[0].get_data().values, np.sort(change), atol=1e-9)
        assert axes.get_xlabel() == f"{sum(change < -1e-6)} lose · {sum(change > 1e-6)} gain"
        ends = [int(text.get_text().removeprefix("client ")) for text in axes.get_xticklabels()]
        assert change[ends] == pytest.approx([change.min(), change.max()])
    assert len({axes.get_ylim() for axes in plot.figure.axes}) == 1


def test_new_clients_are_kept_apart(diagnosed):
    (ranked,), (new,) = drawn(clients.ranked, diagnosed), drawn(scores.new_clients, diagnosed)
    trained = np.sort(own([diagnosed], "ft"))
    assert len(trained) == 6
    np.testing.assert_allclose(lines(ranked.figure.axes[0], "ft")[0].get_ydata(), trained)
    expected = [100 * diagnosed.results[f"{name}.new"]["test"]["local"] for name in ("fedper", "ft")]
    assert [x for x, _ in points(new.figure.axes[0], "new/local")] == pytest.approx(expected)


def test_staleness_groups_the_clients_by_their_last_visit(diagnosed):
    (plot,) = drawn(clients.staleness, diagnosed)
    fresh = where(diagnosed.clients, method="fedper", split="test", staleness=0)["score"].to_numpy()
    assert points(plot.figure.axes[0], "fedper")[0] == pytest.approx((0, 100 * fresh.mean()))


def test_a_row_of_the_matrix_is_one_clients_model(diagnosed):
    (plot,) = drawn(matrix.cross_client, diagnosed)
    image = plot.figure.axes[1].images[0].get_array()
    assert image.shape == (7, 7)
    for row in where(diagnosed.table("matrix"), method="ft", split="test").to_pylist():
        assert image[int(row["client"]), int(row["other"])] == pytest.approx(100 * row["score"])


def test_the_final_diagnostics_are_drawn_as_stored(diagnosed):
    def axes_of(drawing, number=0):
        return drawn(drawing, diagnosed)[0].figure.axes[number]

    stored = diagnosed.results["ft"]["test"]
    moved = points(axes_of(diagnostics.distortion), "ft")
    np.testing.assert_allclose(moved, [(stored["relative_distortion"], 100 * stored["global"])])
    for drawing, scale, names in (
        (diagnostics.mismatch, 100, ("local", "probe", "match")),
        (diagnostics.cosine, 1, ("cosine",)),
        (diagnostics.own_activation, 100, ("own_activation", "own_neurons")),
    ):
        axes = axes_of(drawing)
        assert [points(axes, n)[1][0] for n in names] == pytest.approx([scale * stored[n] for n in names])
    epochs = points(axes_of(diagnostics.epochs, 1), "ft")
    assert epochs[0] == pytest.approx((0, 100 * diagnosed.results["fedper"]["test"]["global"]))
    assert epochs[-1] == pytest.approx((2, 100 * stored["global"]))
    zeros = where(diagnosed.table("tsne"), method="ft", label="0").to_pylist()
    assert points(axes_of(tsne.tsne, 1), "0") == [(row["x"], row["y"]) for row in zeros] != []


def test_the_label_map_has_each_clients_shares(diagnosed):
    (plot,) = drawn(label_map.label_maps, diagnosed)
    sizes, shares = (
        plot.figure.axes[0].patches[0].get_data().values,
        plot.figure.axes[1].images[0].get_array(),
    )
    np.testing.assert_allclose(shares.sum(axis=0), 100)
    for row in diagnosed.table("labels").to_pylist():
        client = int(row["client"])
        assert shares[int(row["label"]), client] * sizes[client] / 100 == pytest.approx(row["samples"])


def test_a_large_label_map_shows_real_clients_and_not_their_means(diagnosed, tmp_path):
    result, numbers = copy_of(diagnosed, tmp_path / "run"), np.arange(100_000)
    result.summary["classes"] = [str(number) for number in range(200)]
    columns = {
        "client": numbers.astype(str),
        "label": (numbers % 200).astype(str),
        "samples": numbers * 0 + 3,
    }
    write_table(result.path / "labels.parquet", pa.table(columns))
    (plot,) = drawn(label_map.label_maps, result)
    shares = plot.figure.axes[1].images[0].get_array()
    assert shares.shape == (200, 250)
    assert (shares.max(axis=0) == 100).all()
    assert (np.diff(shares.argmax(axis=0)) >= 0).all()
    assert "300,000 training samples of 200 classes, on 100,000 clients" in plot.caption


def test_a_method_keeps_its_colour_in_every_figure(study_plots):
    plots = study_plots.values()
    for number, label in enumerate(list(METHODS)[:-1]):
        found = [line for plot in plots for axes in plot.figure.axes for line in lines(axes, label)]
        assert len(found) > 2
        assert {line.get_color() for line in found} == {MethodStyle(number).colour}


def test_forty_methods_are_told_apart_as_marks_and_as_lines():
    styles = [MethodStyle(number).line for number in range(40)]
    assert len({(style["color"], style["marker"]) for style in styles}) == 40
    assert len({(style["color"], style["linestyle"]) for style in styles}) == 40


def test_a_perfect_run_with_a_central_score_is_drawn_consistently(tmp_path):
    y = np.arange(200) % 2
    x = (np.eye(2)[y] + np.random.default_rng(0).normal(0, 0.01, (200, 2))).astype("f")
    source = {"train": (x[:160], y[:160]), "test": (x[160:], y[160:])}
    data = {"source": source, "partition": {"name": "iid", "clients": 3}}
    settings = {"data": data, "algorithm": "ditto", "personalize": "ft", "rounds": 5, "train": {"lr": 0.3}}
    run = rayfl.run(settings, tmp_path / "run", overrides={"runtime.backend": "local", "report": False})
    (plot,) = drawn(matrix.cross_client, run)
    assert [axes.images[0].get_clim() for axes in plot.figure.axes[:2]] == [(99, 100)] * 2
    (central,), (dots,) = drawn(curves.central, run), drawn(scores.local_vs_global, run)
    colours = {lines(p.figure.axes[0], "ditto.shared")[0].get_color() for p in (central, dots)}
    assert len(colours) == 1
    assert not contents_of([run]).sections[0].is_paired

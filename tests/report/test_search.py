from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from rayfl.report.loading import load_report_data
from rayfl.report.plots.heat_maps import heat_maps
from rayfl.report.plots.parameters import parameters
from rayfl.report.plots.search_space import Dimension
from tests.report.support import drawn, plots_of, points, tables_of


def parameter_plots(sweep):
    return {plot.name: plot for plot in drawn(lambda report: parameters(sweep, report), sweep)}


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def searched(study, space, rows, **settings):
    """The study, as if `_hidden` had searched `space` and got these trials."""
    config = study.config | settings | {"methods": {"_hidden": {"set": {}, "space": space}}}
    defaults = {"method": "_hidden", "status": "finished", "score": None, "best": False}
    return replace(study, config=config, trials=pa.Table.from_pylist([defaults | row for row in rows]))


def test_listed_values_are_in_order_and_diverged_trials_show(study):
    plots = parameter_plots(study)
    axes, strip = plots["parameter_train.lr"].figure.axes
    assert (ticks(strip.xaxis), ticks(strip.yaxis)) == (["0.01", "0.1", "1e+30"], ["diverged"])
    assert points(strip, "diverged") == [(2, 0), (2, 0)]
    scored = [row for row in study.trials.to_pylist() if row["score"] is not None]
    placed = {row["trial"]: ([0.01, 0.1].index(row["config/train.lr"]), 100 * row["score"]) for row in scored}
    assert sorted(points(axes, "_hidden")) == sorted(placed.values())
    assert points(axes, "winner") == [placed[row["trial"]] for row in scored if row["best"]]
    assert ticks(plots["parameter_train.flooding"].figure.axes[1].xaxis) == ["null", "0.1"]


@pytest.mark.parametrize(("kind", "scale"), [("loguniform", "log"), ("uniform", "linear")])
def test_a_continuous_axis_spans_its_range_and_every_ending_has_a_lane(study, kind, scale):
    ends = {0.002: "stopped", 0.9: "diverged", 0.5: "failed", 0.3: "pending"}
    rows = [{"config/lr": 0.1, "score": 0.5}, *({"config/lr": x, "status": s} for x, s in ends.items())]
    axes, strip = parameter_plots(searched(study, {"lr": {kind: [0.001, 1]}}, rows))[
        "parameter_lr"
    ].figure.axes
    assert (axes.get_xscale(), points(axes, "_hidden")) == (scale, [(0.1, 50)])
    assert axes.get_xlim()[0] < 0.001 < 1 < axes.get_xlim()[1]
    assert ticks(strip.yaxis) == ["stopped", "diverged", "failed"]
    assert [points(strip, status) for status in ticks(strip.yaxis)] == [[(0.002, 0)], [(0.9, 1)], [(0.5, 2)]]


def test_the_heat_map_has_a_cell_for_each_trial(study):
    (plot,) = heat_maps(study, load_report_data([study]))
    axes = plot.figure.axes[0]
    assert plot.name == "heat_map_train.flooding-train.lr"
    texts = {text.get_position(): text.get_text() for text in axes.texts}
    for row in study.trials.to_pylist():
        cell = (
            ticks(axes.xaxis).index(row["config/train.flooding"]),
            [0.01, 0.1, 1e30].index(row["config/train.lr"]),
        )
        assert texts[cell] == ("diverged" if row["score"] is None else f"{100 * row['score']:.1f}")
        assert (axes.patches[0].get_xy() == (cell[0] - 0.5, cell[1] - 0.5)) == row["best"]


@pytest.mark.parametrize(("mode", "best"), [("max", 3), ("min", 2)])
def test_a_binned_cell_holds_its_best_trial(study, mode, best):
    space = {"a": {"loguniform": [1e-5, 1]}, "b": {"randint": [1, 3]}}
    trials = [(2e-5, 1, 3.0), (5e-5, 1, 2.0), (6e-5, 1, None), (1.0, 2, 7.0)]
    rows = [{"config/a": a, "config/b": b, "score": score} for a, b, score in trials]
    (plot,) = heat_maps(searched(study, space, rows, mode=mode, metric="val/loss"), load_report_data([study]))
    expected = np.full((2, 5), np.nan)
    expected[0, 0], expected[1, 4] = best, 7
    np.testing.assert_array_equal(plot.figure.axes[0].images[0].get_array().filled(np.nan), expected)


def test_values_of_any_type_find_their_place():
    dimension = Dimension.of("k", [{"grid": [1, None, "sgd", True, [8, 8]]}, {"choice": [1.0, 0.5]}])
    assert dimension.bins() == ["null", "sgd", "true", "[8, 8]", "0.5", "1"]
    cells = ["null", "sgd", "true", "[8, 8]", "0.5", "1", "1.0"]
    assert [dimension.place({"config/k": cell}) for cell in cells] == [0, 1, 2, 3, 4, 5, 5]


def test_a_sweep_shows_its_winners_on_validation_data_alone(study):
    sweep = replace(study, summary=study.summary | {"kind": "sweep"})
    tables, (winner,) = tables_of(sweep), [row for row in study.trials.to_pylist() if row["best"]]
    row = next(row for row in tables["Validation accuracy"] if row["Method"] == "_hidden")
    assert row["Local"] == f"{100 * winner['score']:.1f}"
    plots = plots_of(sweep).values()
    labels = [text for plot in plots for a in plot.figure.axes for text in (a.get_xlabel(), a.get_ylabel())]
    assert "Local validation accuracy (%)" in labels
    assert "test " not in " ".join([*labels, *tables, *(plot.caption for plot in plots)]).lower()

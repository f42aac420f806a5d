import pytest

import rayfl
from tests.report.support import BASE, legend_of, lines, plots_of, points


def study(tmp_path, methods, **keys):
    return rayfl.study({"experiment": BASE, "methods": methods, "seeds": [1], **keys}, tmp_path, quiet=True)


def test_the_shared_model_has_a_curve_and_each_personalizer_a_final_mark(tmp_path):
    changes = {
        "algorithm": "ditto",
        "personalize": ["ft", "lp"],
        "early_stopping": {"metric": "val/loss", "mode": "max"},
    }
    run = rayfl.run(BASE, tmp_path, overrides=changes, quiet=True)
    [axes], best = plots_of(run)["accuracy_curves"].figure.axes, run.summary["best_round"]
    assert best < 4
    for label, place in (("ditto", best - 1), ("ditto.shared", best - 1), ("ft", 0), ("lp", 0)):
        assert points(axes, label)[place] == pytest.approx((best, 100 * run.results[label]["test"]["local"]))
    assert points(axes, "kept") == [points(axes, "ditto")[best - 1]]


def test_only_the_same_loss_shares_axes(tmp_path):
    methods = {name: {"set": {"algorithm": name}} for name in ("moon", "fedavg", "fedprox", "fedrod")}
    plots = plots_of(study(tmp_path, methods | {"flooded": {"set": {"train.flooding": 0.5}}}))
    assert legend_of(plots["loss_curves"]) == ["fedavg", "fedprox"]
    assert [axes.get_title() for axes in plots["other_loss_curves"].figure.axes] == [
        "moon",
        "fedrod",
        "flooded",
    ]
    assert len(legend_of(plots["train_accuracy_curves"])) == 5


def test_thirty_methods_get_panels_of_a_few_lines(tmp_path):
    methods = {f"rate {n}": {"set": {"train.lr": 0.01 * n, "rounds": 2}} for n in range(1, 31)}
    plots = plots_of(study(tmp_path, methods))
    for name in ("accuracy_curves", "loss_curves", "client_scores", "accuracy_vs_bytes"):
        grid = plots[name].figure.axes
        shown = [[text.get_text() for text in axes.get_legend().get_texts()] for axes in grid]
        assert [label for labels in shown for label in labels] == list(methods)
        for axes, labels in zip(grid, shown, strict=True):
            assert len({lines(axes, label)[0].get_color() for label in labels}) == len(labels) == 5


def test_axes_have_words_and_not_keys(tmp_path):
    plot = plots_of(study(tmp_path, ["fedavg"], space={"train.lr": {"grid": [0.01, 0.1]}}))[
        "parameter_train.lr"
    ]
    [axes] = plot.figure.axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Learning rate", "Local validation accuracy (%)")

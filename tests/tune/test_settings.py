"""Studies of several settings, and seeds that draw their own clients."""

import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import rayfl
from rayfl.cli import app
from rayfl.config.overrides import parse_overrides
from rayfl.config.sweep_reading import read_sweep
from rayfl.evaluation.jackknife import standard_error
from tests.report.support import legend_of, lines, plots_of, points
from tests.support import command
from tests.tune.support import EXPERIMENT, PROBES, RATES, grid, plan, rows

ALPHAS = {"α = 0.3": {"data.partition.alpha": 0.3}, "α = 10": {"data": {"partition": {"alpha": 10}}}}
METHODS = {"FedAvg": {}, "FT": {"set": {"personalize": {"name": "ft", "epochs": 2}}}}
STUDY = plan(methods=METHODS, space=RATES, settings=ALPHAS, seeds=[1, 2], repartition=True)
SITES = f"{PROBES}:sites"
TABLES = ("table.md", "table.tex", "table.csv", "differences.tex")


def tables_in(folder):
    return {name: (folder / name).read_text("utf-8") for name in TABLES}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return rayfl.study(STUDY, tmp_path_factory.mktemp("whole"), quiet=True)


def test_each_setting_gives_what_a_study_of_its_own_would(whole, study, tmp_path):
    folders = []
    for setting, alpha in (("α = 0.3", 0.3), ("α = 10", 10)):
        alone = study(STUDY | {"settings": None}, setting, overrides={"data.partition.alpha": alpha})
        assert whole.best[setting] == alone.best
        for ours, theirs in ((whole.results, alone.results), (whole.trials, alone.trials)):
            own = [
                row[1:]
                for row in rows(ours, "setting", "method", "fingerprint", "val/local")
                if row[0] == setting
            ]
            assert own == rows(theirs, "method", "fingerprint", "val/local")
        folders.append(str(alone.path))
    assert not whole.summary["cautions"]
    assert CliRunner().invoke(app, ["report", *folders, "--out", "both"]).exit_code == 0
    assert tables_in(tmp_path / "both") == tables_in(whole.path)


def test_the_table_has_a_column_for_each_setting(whole):
    frame = whole.frame("results")
    cells = frame.groupby(["method", "setting"])["test/local"].agg(["mean", "std"]) * 100
    table = (whole.path / "table.md").read_text("utf-8")
    assert table.startswith("| Method | α = 0.3 | α = 10 |")
    for method in METHODS:
        row = " | ".join("{:.1f} ± {:.1f}".format(*cells.loc[method, setting]) for setting in ALPHAS)
        assert f"| {method} | {row} |" in table
    assert "2 seeds, each with its own clients. The test sample adds a standard error of up to" in table
    assert "covers the seeds and the test sample, and not the search" in table


def test_the_interval_covers_the_test_sample(whole):
    def replicates(method):
        runs = [whole.run(method, "α = 10", seed=seed).frame("jackknife") for seed in (1, 2)]
        return np.mean([run[run["metric"] == "local"]["replicates"].iloc[-1] for run in runs], axis=0)

    row = whole.frame().set_index(["method", "setting"]).loc["FT", "α = 10"]
    assert row["test/local test error"] == pytest.approx(standard_error(replicates("FT")))
    assert row["difference test error"] == pytest.approx(
        standard_error(replicates("FT") - replicates("FedAvg"))
    )
    assert row["difference total high"] >= row["difference high"]
    assert row["difference total high"] - row["difference"] > 1.96 * row["difference test error"] > 0


def test_each_seed_has_its_own_clients_and_all_methods_share_them(whole):
    assert (
        len(set(rows(whole.results, "data"))) == len(set(rows(whole.results, "setting", "seed", "data"))) == 4
    )
    assert whole.run("FT", "α = 10", seed=2).config["data"]["redraw"] == 2
    winner = yaml.safe_load((whole.path / "best" / "α = 10" / "FT.yaml").read_text("utf-8"))
    assert (winner["data"]["redraw"], winner["data"]["partition"]["alpha"]) == (None, 10)


def test_adding_or_renaming_a_setting_runs_only_what_is_missing(study, notes):
    sweep = plan({"algorithm": notes.method()}, space=RATES, seeds=[1])
    first = study(sweep, "out")
    times = {path: path.stat().st_mtime_ns for path in first.path.glob("*/*/summary.json")}
    settings = {"as before": None, "fewer": {"clients_per_round": 2}}
    second = study(sweep | {"settings": settings}, "out")
    assert {path: path.stat().st_mtime_ns for path in times} == times
    assert len(list(second.path.glob("*/*/summary.json"))) == 2 * len(times)
    assert rows(second.results, "setting", "folder")[0] == ("as before", rows(first.results, "folder")[0])


def test_a_setting_fixes_a_key_that_is_searched_and_skips_an_option_that_a_method_lacks(study):
    methods = {
        "FedAvg": {},
        "FedProx": {"set": {"algorithm": "fedprox"}, "space": {"algorithm.mu": grid(3, 4)}},
    }
    result = study(
        plan(methods=methods, settings={0.1: {"algorithm.mu": 0.1}, 1: {"algorithm.mu": 1}}, seeds=[1])
    )
    assert [result.run("FedProx", setting).config["algorithm"]["mu"] for setting in ("0.1", "1")] == [0.1, 1]
    assert result.run("FedAvg", "0.1").path == result.run("FedAvg", "1").path
    assert (
        "FedAvg has no algorithm.mu, so that key of the settings does not change it."
        in result.summary["notices"]
    )


def test_scrambled_test_labels_change_no_winner_and_no_round(study):
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 6)).astype(np.float32)
    y = (x[:, 0] + random.normal(size=500) > 0).astype(int)
    found = []
    for name, labels in (("true", y[400:]), ("scrambled", random.permutation(y[400:]))):
        np.savez(
            f"{name}.npz", x=x, y=np.concatenate([y[:400], labels]), part=["train"] * 400 + ["test"] * 100
        )
        changes = {"data.source": f"{name}.npz", "data.split": {"column": "part", "val": 0.3}, "rounds": 12}
        result = study(STUDY, name, overrides=changes | {"early_stopping": {"patience": 2}})
        chosen = rows(result.results, "training/best_round", "fingerprint", "personalized_fingerprint")
        found.append(
            (result.best, rows(result.trials, "score", "rounds"), chosen, rows(result.results, "test/local"))
        )
    assert found[0][:3] == found[1][:3]
    assert found[0][3] != found[1][3]
    assert min(rounds for _, rounds in found[0][1]) < 12


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", "ray"])
def test_a_study_that_is_killed_and_resumed_gives_the_same_table(study, tmp_path, backend):
    sweep = STUDY | {"experiment": EXPERIMENT | {"rounds": 30, "early_stopping": {"patience": 4}}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(sweep, sort_keys=False))
    arguments = "study", "study.yaml", f"runtime.backend={backend}", "--out", "killed"
    for kind, count in (("stages", 3), ("runs", 3)):
        with command(*arguments, stdout=subprocess.DEVNULL) as process:
            while len(list(tmp_path.glob(f"killed/{kind}/*"))) < count and process.poll() is None:
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert command(*arguments, stdout=subprocess.DEVNULL).wait() == 0
    assert tables_in(tmp_path / "killed") == tables_in(study(sweep, "whole").path)


def test_the_report_has_a_panel_for_each_setting_and_a_colour_for_each_method(whole):
    plots = plots_of(whole)
    for name in (
        "scores_by_setting",
        "paired_differences",
        "accuracy_curves",
        "local_vs_global",
        "client_scores",
    ):
        grid = plots[name].figure.axes
        assert [axes.get_title() for axes in grid] == list(ALPHAS)
        assert {line.get_color() for axes in grid for line in lines(axes, "FT")} == {"#ffa90e"}
    assert {"setting_1_label_map", "setting_2_parameter_train.lr"} <= plots.keys()
    sensitivity = plots["sensitivity_data.partition.alpha"]
    [axes], means = sensitivity.figure.axes, whole.frame().query("method == 'FT'")["test/local mean"]
    assert points(axes, "FT") == pytest.approx(np.column_stack([[0.3, 10], 100 * means]))
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Dirichlet α", "Local test accuracy (%)")
    assert (legend_of(sensitivity), len(axes.collections)) == (list(METHODS), 2)


def test_no_settings_loss_is_cut_off_by_anothers_scale(study):
    experiment = {"algorithm": "local", "train": {"lr": 0.3, "epochs": 3}}
    result = study(plan(experiment, settings={"long": {"rounds": 60}, "short": {"rounds": 30}}, seeds=[1]))
    grid = plots_of(result)["loss_curves"].figure.axes
    assert [axes.get_yscale() for axes in grid] == ["log", "log"]
    for axes in grid:
        assert axes.get_ylim()[0] < min(min(line.get_ydata()) for line in axes.lines)


def test_a_notice_that_holds_in_several_cells_is_given_once(study):
    methods = {"FedAvg": {}, "FedPer": {"set": {"algorithm": "fedper"}}}
    result = study(STUDY | {"methods": methods, "space": {"train.lr": grid(1e-4, 0.1)}, "seeds": [1]})
    assert [text for text in result.summary["notices"] if "edge" in text] == [
        "FedAvg, FedPer in every setting: the best train.lr, 0.1, is at the upper edge of its range."
    ]


def test_a_sweep_of_settings_shows_no_test_score(tune):
    result = tune(STUDY)
    assert not any(
        "test" in axes.get_ylabel() + axes.get_xlabel()
        for p in plots_of(result).values()
        for axes in p.figure.axes
    )
    assert result.run("FT", "α = 10").config["train"]["lr"] == result.best["α = 10"]["FT"]["train.lr"]


def test_a_study_without_its_runs_says_that_the_test_sample_is_not_covered(whole, tmp_path):
    shutil.copytree(whole.path, "bare", ignore=shutil.ignore_patterns("runs"))
    assert CliRunner().invoke(app, ["report", "bare"]).exit_code == 0
    table = tables_in(tmp_path / "bare")["table.md"]
    assert "from the test sample is not known" in table
    assert "covers the seeds alone" in table


def test_overrides_reach_the_settings():
    overrides = {
        "settings.α = 10": None,
        "settings.α = 0.3.rounds": 7,
        "settings.iid": {"data.partition": "iid"},
    }
    assert read_sweep(STUDY, overrides).settings == {
        "α = 0.3": {"data.partition.alpha": 0.3, "rounds": 7},
        "iid": {"data.partition": "iid"},
    }


def test_a_command_line_reaches_labels_with_an_equals_sign_and_removes_their_latex():
    words = [
        "settings.α = 0.3=null",
        "settings.α = 10.5={rounds: 2}",
        "settings.α = 10.rounds=1",
        "methods.FT=null",
    ]
    table = {"latex": {"α = 0.3": "a", "α = 10": "b", "FT": "c"}}
    sweep = read_sweep(STUDY | {"table": table}, parse_overrides(words))
    assert sweep.settings == {"α = 10": ALPHAS["α = 10"] | {"rounds": 1}, "α = 10.5": {"rounds": 2}}
    assert sweep.table.latex == {"α = 10": "b"}


def test_joined_studies_say_how_their_seeds_differ(study, tmp_path):
    study(plan(methods=["fedavg"], seeds=[1, 2, 3], repartition=True), "a")
    study(plan(methods=["local"], seeds=[1, 2]), "b")
    assert CliRunner().invoke(app, ["report", "a", "b", "--out", "both"]).exit_code == 0
    table = (tmp_path / "both" / "table.md").read_text("utf-8")
    assert table.startswith("| Method | a | b |")
    assert table.count("(n=2)") == 1
    assert "over 2 to 3 seeds. They have their own clients only in a." in table


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {
                "settings": {"a": {"algorithm.mu": 5}},
                "methods": {"P": {"set": {"algorithm": {"name": "fedprox", "mu": 0.01}}}},
            },
            "both the setting a and the method P set algorithm.mu",
        ),
        ({"settings": {"a": {"seed": 1}}}, "a: seed cannot differ between settings"),
        ({"settings": {"a": {"personalize": "lp"}}}, "both the setting a and the method FT set personalize"),
        ({"settings": {"a": {"algorithm.mu": 1}}}, "FedAvg in a .*has no option 'mu'"),
        ({"settings": {"a": {"data.partition.alhpa": 1}}}, "FedAvg in a .*Did you mean 'alpha'"),
        ({"settings": {"a": {}, "b": {"rounds": 3}}}, "a and b make the same experiments"),
        ({"settings": {"a": {}, "A": {"rounds": 2}}}, "would share a file name"),
        ({"settings": {"a": 0.1}}, r"settings\.a"),
        ({"settings": {str(n): {} for n in range(101)}}, "number of settings"),
        (
            {"settings": {"a": {"data.source": SITES, "data.client": "site", "data.partition": None}}},
            "no other clients",
        ),
        ({"table": {"latex": {"FedAgv": "x"}}}, "'FedAgv' is no method"),
        ({"table": {"latex": {"FT": "$x"}}}, "unmatched"),
        ({"table": {"latex": {"FT": "$\alpha$"}}}, "single quotes"),
    ],
)
def test_bad_settings_are_refused_before_any_trial(study, tmp_path, changes, message):
    with pytest.raises(rayfl.InputError, match=message):
        study(STUDY | changes, "out")
    assert not (tmp_path / "out").exists()

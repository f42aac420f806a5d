"""Sweeps and studies in this process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.report.page import write_report
from rayfl.storage.sweep_folder import SweepFolder
from rayfl.tune.trial_queue import TrialQueue
from tests.tune.support import DIVERGING, LABELS, PROBES, RATES, grid, outcomes, plan, rows

pytestmark = pytest.mark.slow


def table(result):
    return (result.path / "table.md").read_text()


def test_the_best_file_gives_its_trials_bits_and_score(tune, run):
    methods = {
        "fedavg": {},
        "lp_ft": {"set": {"personalize": "lp_ft"}, "space": {"personalize.lr": grid(0.001, 0.1)}},
    }
    experiment = {"engine": "auto", "model": {"name": "mlp", "hidden": [12], "dropout": 0.1}}
    experiment |= {"eval": {"diagnostics": "distortion"}}
    result = tune(plan(experiment, space=RATES, methods=methods, metric="val/average"))
    assert result.path.parent.name == "runs"
    for label in methods:
        trials = [trial for trial in result.trials.to_pylist() if trial["method"] == label]
        [best] = [trial for trial in trials if trial["best"]]
        assert best["score"] == max(trial["score"] for trial in trials) > min(t["score"] for t in trials)
        assert result.best[label]["train.lr"] == best["config/train.lr"]
        again = run(read_experiment(result.path / "best" / f"{label}.yaml"))
        assert (
            again.fingerprint == best["fingerprint"] == rayfl.load(result.path / best["folder"]).fingerprint
        )
        assert again.summary["fingerprints"].get(label) == best["personalized_fingerprint"]
        assert again.results[label]["val"]["average"] == best["score"]
        assert "distortion" in again.results[label]["val"]


def test_a_loss_is_minimized_and_a_diagnostic_can_be_the_objective(tune):
    result = tune(plan(space=RATES, metric="val/loss"))
    assert rows(result.trials, "score", "best")[1] == (min(rows(result.trials, "val/loss")), True)
    experiment = {"personalize": {"name": "ft", "epochs": 1}, "eval": {"diagnostics": "distortion"}}
    space = {"personalize.lr": grid(0.1, 0.001)}
    result = tune(plan(experiment, space=space, metric="val/distortion", mode="min"))
    assert result.best == {"ft": {"personalize.lr": 0.001}}


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_scrambled_test_labels_change_no_choice(study, search):
    random = np.random.default_rng(0)
    y = random.integers(3, size=400)
    x, part = (np.eye(3)[y] + random.normal(0, 0.5, (400, 3))), np.resize(["train", "val", "test"], 400)
    results = []
    for labels in (y, np.where(part == "test", random.permutation(y), y)):
        np.savez("rows.npz", x=x.astype("float32"), y=labels, part=part)
        data = {"source": "rows.npz", "split": "part", "partition": {"name": "iid", "clients": 4}}
        space = {"train.lr": {"loguniform": [0.001, 1]}}
        results.append(study(plan({"data": data}, space=space, trials=6, seeds=[1], search=search)))
    assert outcomes(results[0]) == outcomes(results[1])
    assert rows(results[0].results, "test/local")[0] > rows(results[1].results, "test/local")[0] + 0.2
    assert not [column for column in results[0].trials.column_names if "test" in column]


def shared(notes, **keys):
    """Two personalizers and a baseline, all on one algorithm."""
    rates = {"personalize.lr": grid(0.01, 0.1)}
    methods = {
        "plain": {},
        "one": {"set": {"personalize": notes.method("Tuned")}, "space": rates},
        "two": {"set": {"personalize": notes.method("Tuned", epochs=2)}, "space": rates},
    }
    return plan({"algorithm": notes.method()}, methods=methods, seeds=[1, 2]) | keys


def work(notes):
    """The federated stages trained and the personalizations made, since the last call."""
    return len(notes.take("rounds")) / 3, len(notes.take("personalized"))


def test_a_stage_is_trained_once_and_only_what_is_missing_runs(tune, study, notes):
    given = shared(notes)
    tuned = tune(given, "out")
    assert work(notes) == (1, 4)
    assert len(set(rows(tuned.trials, "fingerprint"))) == 1
    studied = study(given, "out")
    assert work(notes) == (2, 4)
    assert outcomes(studied) == outcomes(tuned)
    assert study(given, "out").results == studied.results
    assert work(notes) == (0, 0)

    study(given, "out", overrides={"seeds": [0, 1, 2]})  # the search's stage and scores serve seed 0
    assert work(notes)[0] == 0
    study(given, "out", overrides={"seeds": [0, 1, 2, 3]})
    assert work(notes) == (1, 2)
    given["methods"]["three"] = {"set": {"personalize": notes.method("Tuned", epochs=3)}}
    grown = study(given, "out")
    assert work(notes) == (0, 2)
    assert len(list(Path("out/stages").iterdir())) == 4
    assert rows(grown.results, "status") == ["finished"] * 8


def test_tune_after_study_loses_nothing(tune, study, notes):
    given = shared(notes)
    first = study(given, "out", overrides={"seeds": [4, 5], "baseline": "one", "columns": "test/pooled"})
    before = table(first)
    shutil.copy("out/best/one.yaml", "out/best/mine.yaml")
    work(notes)
    after = tune(given, "out")
    assert work(notes) == (0, 0)
    assert (after.summary["kind"], after.results, table(after)) == ("study", first.results, before)
    assert sorted(path.stem for path in Path("out/best").iterdir()) == ["mine", "one", "plain", "two"]

    given["methods"]["new"] = {"set": {"train.lr": 0.2}}
    after = tune(given, "out")
    assert work(notes) == (1, 0)
    assert "| new | - | 0, 2 pending | - |" in table(after)
    assert {line for line in before.splitlines() if line.startswith("|")} < set(table(after).splitlines())
    write_report(after)
    assert "2 pending" in Path("out/report.html").read_text("utf-8")


def test_for_a_seed_all_methods_see_the_same_split_weights_and_participants(study, notes):
    methods = {name: {"set": {"algorithm": notes.method(knob=knob)}} for knob, name in enumerate("ab")}
    methods["b"]["set"]["train.lr"] = 0.2
    untrained = {f"{name}0": {"set": {"algorithm": name, "rounds": 0}} for name in ("fedavg", "fedprox")}
    result = study(plan(methods=methods | untrained, seeds=[1, 2]))
    participants = notes.take("participants")
    assert participants[:6] == participants[6:]
    assert participants[:3] != participants[3:6]
    listed = rows(result.results, "method", "seed", "folder")
    runs = {(method, seed): rayfl.load(result.path / folder) for method, seed, folder in listed}
    assert len({run.summary["inputs"]["data"] for run in runs.values()}) == 1
    assert runs["fedavg0", 1].fingerprint == runs["fedprox0", 1].fingerprint != runs["fedavg0", 2].fingerprint


def test_an_interrupted_optuna_search_resumes_to_the_same_trials(tune, notes, monkeypatch):
    space = {"train.lr": {"loguniform": [0.001, 1]}, "train.epochs": grid(1, 2)}
    given = plan({"algorithm": notes.method()}, space=space, trials=10, search="optuna")
    whole = tune(given, "whole")
    assert work(notes) == (10, 0)

    def take(queue, take=TrialQueue.take):
        if queue.progress[0] == 6:
            raise KeyboardInterrupt
        return take(queue)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="To resume, add --out"):  # noqa: PT012
        patch.setattr(TrialQueue, "take", take)
        tune(given, "out")
    partial = rayfl.load_sweep("out")
    assert (partial.status, partial.best) == ("interrupted", {})
    assert rows(partial.trials, "status").count("finished") == 6
    assert outcomes(tune(given, "out")) == outcomes(whole)
    assert work(notes) == (10, 0)


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"metric": "val/pooled"}, "metric: val/local -> val/pooled"),
        ({"trials": 1}, "trials: null -> 1"),
        ({"space.train.lr": grid(0.001)}, r"space.train.lr.grid: \[0.001, 0.3\] -> \[0.001\]"),
        ({"train.batch_size": 8}, "train.batch_size: 16 -> 8"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"rounds": 2}, "it may only grow"),
    ],
)
def test_a_different_sweep_is_refused_and_changes_nothing(tune, overrides, difference):
    tune(plan(space=RATES), "out")
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    with pytest.raises(rayfl.InputError, match=difference):
        tune(plan(space=RATES), "out", overrides=overrides)
    assert before == {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_runtime_eval_and_personalize_may_change_and_the_stored_file_resumes(tune, notes):
    given = plan({"algorithm": notes.method()}, space=RATES)
    first = tune(given, "out")
    work(notes)
    assert outcomes(tune("out/sweep.yaml", "out", overrides={"runtime.actors": 5})) == outcomes(first)
    tune(given, "out", overrides={"eval.panel": 2, "personalize": notes.method("Tuned")})
    assert work(notes) == (0, 2)


def test_more_rounds_continue_the_stages_unless_a_schedule_depends_on_them(tune, notes):
    methods = {"flat": {}, "cosine": {"set": {"train.schedule": "cosine", "algorithm.knob": 1}}}
    given = plan({"algorithm": notes.method()}, methods=methods)
    tune(given, "out")
    work(notes)
    grown = tune(given, "out", overrides={"rounds": 4})
    assert notes.take("rounds") == ["0 4", "1 1", "1 2", "1 3", "1 4"]
    assert outcomes(grown) == outcomes(tune(given, "fresh", overrides={"rounds": 4}))


def test_a_folder_has_one_writer_and_one_kind(tune, run):
    tune(plan(), "out")
    with SweepFolder(Path("out")).locked(), pytest.raises(rayfl.InputError, match="another process"):
        tune(plan(), "out")
    with pytest.raises(rayfl.InputError, match="holds a run, not a sweep"):
        tune(plan(), run(read_experiment("out/best/fedavg.yaml")).path)


def test_diverged_and_failed_trials_are_shown_and_only_the_failed_run_again(tune, notes):
    space = {"train.lr": grid(DIVERGING, 0.001), "algorithm.fault": grid("raise", "")}
    given = plan({"algorithm": notes.method()}, space=space)
    result = tune(given, "out")
    assert rows(result.trials, "status", "best") == [
        *[("diverged", False)] * 2,
        ("failed", False),
        ("finished", True),
    ]
    assert rows(result.trials, "score")[:3] == [None] * 3
    assert "probes.py" in rows(result.trials, "error")[2]
    notices = "\n".join(result.summary["notices"])
    assert "Probe: 2 of 4 trials diverged. The first: client" in notices
    assert "Probe: 1 of 4 trials failed. The first: KeyError" in notices
    notes.mend("raise")
    work(notes)
    assert rows(tune(given, "out").trials, "status") == ["diverged", "diverged", "finished", "finished"]
    assert notes.take("rounds") == ["0 2", "0 3"]


def test_a_personalizer_that_diverges_spoils_no_other_trial(tune):
    result = tune(plan({"personalize": "ft"}, space={"personalize.lr": grid(DIVERGING, 0.01)}))
    assert rows(result.trials, "status") == ["diverged", "finished"]


def test_a_study_shows_what_went_wrong_and_then_raises(study, tune, notes):
    methods = {
        "good": {},
        "wild": {"set": {"train.lr": DIVERGING}},
        "buggy": {"set": {"algorithm": notes.method(fault="raise")}},
        "hopeless": {"space": {"train.lr": grid(DIVERGING, 2 * DIVERGING)}},
    }
    given = plan(methods=methods, seeds=[1, 2], columns="test/local")
    with pytest.raises(rayfl.RunError, match="wild diverged on seed 1, as the table shows"):
        study(given, "out")
    result = rayfl.load_sweep("out")
    before = table(result)
    assert before.splitlines()[3:6] == [
        "| wild | - | 0, 2 diverged |",
        "| buggy | - | 0, 2 failed |",
        "| hopeless | - | 0, 2 diverged |",
    ]
    assert not Path("out/best/hopeless.yaml").exists()
    with pytest.raises(rayfl.RunError, match=r"no trial of wild gave a val/local. wild diverged: client"):
        tune(given, "out")
    assert table(result) == before


def test_a_metric_that_no_trial_can_give_is_explained(tune):
    data = {"source": {"name": "synthetic", "samples": 50}, "partition": {"name": "iid", "clients": 1}}
    with pytest.raises(rayfl.RunError, match=r"gave a val/global. Choose another metric"):
        tune(plan({"data": data, "clients_per_round": 1}, metric="val/global"))


def test_code_edited_during_a_sweep_stops_it(tune, notes, monkeypatch):
    own = Path(shutil.copy(PROBES, "own.py"))

    def end(queue, trial, end=TrialQueue.end, **outcome):
        own.write_text(own.read_text() + "# edited\n")
        end(queue, trial, **outcome)

    monkeypatch.setattr(TrialQueue, "end", end)
    with pytest.raises(rayfl.RunError, match=r"own.py:Probe was edited during the sweep"):
        tune(plan({"algorithm": notes.method() | {"name": "./own.py:Probe"}}, space=RATES), "out")
    assert rayfl.load_sweep("out").status == "failed"


def test_cautions(study, notes):
    methods = {
        "edge": {"space": RATES},
        "middle": {"space": {"train.lr": grid(0.001, 0.3, 100)}, "set": {"train.max_grad_norm": 1}},
        "idle": {"set": {"algorithm": notes.method()}, "space": {"algorithm.knob": grid(1, 2)}},
        "other data": {"set": {"data.partition.alpha": 5}},
    }
    assert study(plan(methods=methods, seeds=[0])).summary["notices"] == [
        "edge: the best train.lr, 0.3, is at the upper edge of its range.",
        "idle: algorithm.knob had no effect. Trials that differ only in it gave the same models, to the bit.",
        "Seed 0 is also the one that the search used, so it is not a fresh seed.",
        "Data keys are set or searched, so not all scores were taken on the same data.",
    ]


def test_an_option_that_changes_only_the_predictions_has_an_effect(tune):
    methods = {"kNN": {"set": {"personalize": "knn_per"}, "space": {"personalize.share": grid(0, 1)}}}
    result = tune(plan(methods=methods))
    assert len(set(rows(result.trials, "personalized_fingerprint"))) == 1
    [notice] = result.summary["notices"]
    assert "edge of its range" in notice


def test_a_winners_own_notices_are_passed_on(tune):
    experiment = {"personalize": {"name": "ft", "lr": DIVERGING}, "on_divergence": "exclude"}
    [notice] = tune(plan(experiment)).summary["notices"]
    assert "clients diverged under ft" in notice


def test_values_of_any_kind_are_recorded(tune):
    space = {"model.hidden": grid([4], [4, 4]), "train.max_grad_norm": grid(None), "train.lr": grid(1, 0.5)}
    result = tune(plan(space=space))
    columns = [f"config/{key}" for key in space]
    assert rows(result.trials, *columns)[1:3] == [("[4]", "null", 0.5), ("[4, 4]", "null", 1.0)]
    assert json.loads((result.path / "summary.json").read_text())["best"] == result.best
    assert str(result.trials.schema.field("error").type) == "string"


def test_labels_stay_text_in_the_terminal_and_in_file_names(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    labels = [*LABELS, "[bold]", "..", "名" * 100]
    given = plan({"rounds": 1}, methods=dict.fromkeys(labels), space={"train.lr": grid(0.1)}, seeds=[1])
    result = rayfl.study(given, "out")
    shown = capsys.readouterr().out
    for label in labels[:-1]:
        assert f"{label} with train.lr=0.1: val/local" in shown
        assert shown.count(f"\n  {label}  ") == 2  # the rows of both tables
    assert sorted(path.name for path in Path("out/best").iterdir())[:-1] == [
        *("%2E..yaml", "%3Cscript%3E.yaml", "=1+1.yaml", "[bold].yaml", "[x].yaml"),
        *("a%2Fb.yaml", "a_b & 5%.yaml"),
    ]
    assert rows(result.results, "method") == list(result.config["methods"]) == labels
    assert {Path(folder).parent.name for folder in rows(result.results, "folder")} == {"runs"}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_baseline_that_inherits_the_personalizer_is_pointed_out(capsys):
    methods = {
        "Plain": {"set": {"algorithm": "fedavg", "personalize": None}},
        "Avg": {"set": {"algorithm": "fedavg"}},
    }
    given = plan({"personalize": {"name": "lp", "epochs": 1}}, methods=methods, seeds=[1])
    [notice] = rayfl.study(given, "out").summary["notices"]
    assert notice.startswith("Avg: its scores are after the experiment's personalizer, lp.")
    assert "Plain (fedavg), Avg (fedavg + lp)" in capsys.readouterr().out

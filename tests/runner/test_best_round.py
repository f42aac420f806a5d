import numpy as np
import pytest

import rayfl
from rayfl.runner.backends import LocalBackend
from rayfl.runner.best_round import BestRound
from rayfl.runner.driver import Driver
from rayfl.runner.events import Evaluated
from rayfl.runner.preparation import prepare
from rayfl.tune.trial import TrialRun
from tests.support import MLP, SMALL, assert_same_bits, small

# It overfits, so the validation loss is lowest in an early round.
BASE = SMALL | MLP | {"rounds": 40, "train": {"batch_size": 8, "lr": 0.3, "epochs": 2}, "eval": {"every": 2}}
RULE = {"metric": "val/loss", "patience": 3}
ALGORITHMS = [
    "fedavg",
    "ditto",
    "fedper",
    "ccvr",
]  # with states, with private weights, and with a closing phase


def run(out, **overrides):
    return rayfl.run(
        BASE, out, overrides={"early_stopping": RULE, "personalize": "ft"} | overrides, quiet=True
    )


def outcome(result):
    summary = result.summary
    rounds = result.rounds.drop_columns(["seconds", "elapsed"]).to_pylist()
    return result.fingerprint, summary["fingerprints"], summary["best_round"], result.results, rounds


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_best_round_is_what_is_scored_personalized_and_exported(tmp_path, algorithm):
    stopped = run(tmp_path / "stopped", algorithm=algorithm)
    best, losses = stopped.summary["best_round"], stopped.rounds["val/loss"].to_pylist()
    assert len(losses) == stopped.summary["rounds"] == best + 6 < 40
    assert losses[best - 1] == min(loss for loss in losses if loss is not None)
    short = run(tmp_path / "short", algorithm=algorithm, rounds=best, early_stopping=None)
    assert outcome(stopped)[:2] == outcome(short)[:2]
    assert (stopped.results, stopped.clients) == (short.results, short.clients)
    assert_same_bits(stopped.model(2).state_dict(), short.model(2).state_dict())
    assert_same_bits((stopped.weights(), stopped.state(2)), (short.weights(), short.state(2)))
    assert outcome(run(tmp_path / "stopped", algorithm=algorithm)) == outcome(stopped)
    assert len(list((tmp_path / "stopped").glob("checkpoints/round-*"))) <= 4


@pytest.mark.parametrize("algorithm", ["ditto", "ccvr"])
@pytest.mark.parametrize("every_round_is_saved", [False, True])
def test_a_run_that_is_interrupted_at_each_evaluation_ends_the_same(
    tmp_path, monkeypatch, algorithm, every_round_is_saved
):
    settings = {"algorithm": algorithm, "runtime.checkpoint_seconds": 0 if every_round_is_saved else 100}
    expected, evaluate, calls = outcome(run(tmp_path / "whole", **settings)), Driver._evaluate, []

    def interrupted(driver):
        calls.append(None)
        if len(calls) % 2:
            raise KeyboardInterrupt
        return evaluate(driver)

    monkeypatch.setattr(Driver, "_evaluate", interrupted)
    for _ in range(20):
        try:
            result = run(tmp_path / "cut", **settings)
            break
        except KeyboardInterrupt:
            pass
    assert len(calls) > 6
    assert outcome(result) == expected


def test_more_rounds_give_what_a_fresh_run_would(tmp_path):
    rule = {"early_stopping": RULE | {"patience": None}, "algorithm": "ccvr", "eval.every": 3}
    fresh = run(tmp_path / "fresh", rounds=14, **rule)
    assert fresh.summary["rounds"] == 14 > fresh.summary["best_round"]
    for rounds in (2, 4, 14):
        grown = run(tmp_path / "grown", rounds=rounds, **rule)
    assert outcome(grown)[:4] == outcome(fresh)[:4]


def test_a_damaged_last_checkpoint_does_not_lose_the_best(tmp_path):
    first = run(tmp_path, algorithm="ditto", **{"runtime.checkpoint_seconds": 0})
    max(tmp_path.glob("checkpoints/round-*")).write_bytes(b"cut")
    assert outcome(run(tmp_path, algorithm="ditto")) == outcome(first)


def test_a_damaged_best_checkpoint_is_reported(tmp_path):
    best = run(tmp_path).summary["best_round"]
    (tmp_path / "checkpoints" / f"round-{best:08d}.safetensors").write_bytes(b"cut")
    with pytest.raises(rayfl.InputError, match=f"round-{best:08d}.safetensors is damaged"):
        run(tmp_path)


@pytest.fixture
def diverging(tmp_path):
    """Names an algorithm whose client 1 diverges in round `at`."""
    (tmp_path / "diverging.py").write_text(
        "from rayfl.algorithms.ccvr import Ccvr\n"
        "class Diverging(Ccvr):\n"
        "    at: int = 6\n"
        "    def train(self, client):\n"
        "        super().train(client)\n"
        "        if client.round == self.at:\n"
        "            next(iter(client.weights.values())).fill_(float('nan'))\n"
    )
    return f"{tmp_path}/diverging.py:Diverging"


@pytest.mark.parametrize("at", [3, 6])
def test_a_divergence_after_the_best_round_keeps_that_round(tmp_path, diverging, at):
    algorithm = {"name": diverging, "at": at}
    stopped = run(tmp_path / "stopped", algorithm=algorithm)
    assert (stopped.status, stopped.summary["rounds"]) == ("finished", at - 1)
    assert any("Training diverged after" in text for text in stopped.summary["cautions"])
    best = stopped.summary["best_round"]
    short = run(tmp_path / "short", algorithm=algorithm, rounds=best, early_stopping=None)
    assert (outcome(stopped)[:2], stopped.results) == (outcome(short)[:2], short.results)
    again = run(tmp_path / "stopped", algorithm=algorithm, rounds=50)
    assert (outcome(again), again.summary["cautions"]) == (outcome(stopped), stopped.summary["cautions"])


def test_a_divergence_before_any_evaluation_ends_the_run(tmp_path, diverging):
    with pytest.raises(rayfl.DivergenceError):
        run(tmp_path / "run", algorithm={"name": diverging, "at": 2})


def test_a_scheduler_sees_the_best_score_so_far_and_never_a_trial_that_has_stopped(tmp_path):
    prepared = prepare(small(BASE, {"early_stopping": RULE}))
    events = TrialRun(prepared, tmp_path / "trial", tmp_path / "stage").run(LocalBackend())
    seen = [event.row["val/loss"] for event in events if isinstance(event, Evaluated)]
    losses = rayfl.load(tmp_path / "trial").rounds["val/loss"].drop_null().to_pylist()
    assert seen == np.minimum.accumulate(losses[:-1]).tolist() != losses[:-1]


def test_the_curves_mark_the_kept_round_and_the_score_after_a_closing_phase(tmp_path):
    result = run(tmp_path, algorithm="ccvr", rounds=4, **{"train.lr": 0.001})
    [axes], best = result.figure("accuracy_curves").axes, result.summary["best_round"]
    marks = {line.get_label(): line.get_xydata().tolist()[-1] for line in axes.lines}
    assert marks["kept"] == pytest.approx([best, 100 * result.rounds["test/local"][best - 1].as_py()])
    for label, name in (("ccvr, after its closing phase", "ccvr"), ("ft", "ft")):
        assert marks[label] == pytest.approx([best, 100 * result.results[name]["test"]["local"]])


def test_a_method_that_sends_nothing_is_drawn_at_its_kept_score(tmp_path):
    experiment = BASE | {"early_stopping": RULE}
    study = rayfl.study({"experiment": experiment, "methods": ["fedavg", "local"]}, tmp_path, quiet=True)
    [axes], means = (
        study.figure("accuracy_vs_bytes").axes,
        study.frame().set_index("method")["test/local mean"],
    )
    assert axes.lines[-1].get_ydata()[0] == pytest.approx(100 * means["local"])


def test_the_test_labels_choose_nothing(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 6)).astype(np.float32)
    y = (x[:, 0] + random.normal(size=400) > 0).astype(int)
    found = []
    for name, labels in (("true", y[300:]), ("scrambled", random.permutation(y[300:]))):
        source = {"train": (x[:300], y[:300]), "test": (x[300:], labels)}
        found.append(run(tmp_path / name, **{"data.source": source}))
    assert outcome(found[0])[:3] == outcome(found[1])[:3]
    assert found[0].results["ft"]["test"] != found[1].results["ft"]["test"]


def test_the_rule():
    def best_of(scores, **changes):
        experiment = small({"rounds": 9, "eval.every": 2, "early_stopping": {"patience": 2}}, changes)
        rule, log = BestRound(experiment), [{} if score is None else {"val/local": score} for score in scores]
        return rule.so_far(log), rule.has_stopped(log), rule.at_the_end(log)

    assert best_of([None, 0.5, None, 0.5]) == (2, False, 2)
    assert best_of([None, 0.5, None, 0.5, None, 0.4]) == (2, True, 2)
    assert best_of([0.9, 0.1, None, 0.2, None, 0.3, None, 0.4, 0.5]) == (8, False, 9)
    assert best_of([None] * 9) == (None, False, 9)
    warmup = {"algorithm": {"name": "fedpews", "warmup_rounds": 4}}
    assert best_of([None, 0.9, None, 0.8, None, 0.1], **warmup) == (6, False, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"early_stopping.metric": "test/local"}, "on validation data, not on test/local"),
        ({"early_stopping.metric": "val/global"}, "measure no 'global'"),
        ({"eval.every": 0}, r"eval\.every cannot be 0"),
        ({"data.split.val": 0}, "needs validation data"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(tmp_path, changes, message):
    with pytest.raises(rayfl.InputError, match=message):
        run(tmp_path, **changes)


@pytest.mark.parametrize("changes", [{"eval.every": 1}, {"eval.clients": 3}, {"early_stopping.patience": 9}])
def test_a_resume_cannot_change_what_chooses_the_round(tmp_path, changes):
    run(tmp_path, rounds=4)
    with pytest.raises(rayfl.InputError, match=next(iter(changes))):
        run(tmp_path, rounds=4, **changes)


@pytest.mark.slow
def test_ray_keeps_the_same_round(tmp_path, shared_ray):
    on_ray = run(tmp_path / "ray", algorithm="ditto", **{"runtime.backend": "ray", "runtime.actors": 2})
    assert outcome(on_ray) == outcome(run(tmp_path / "local", algorithm="ditto"))


@pytest.mark.slow
def test_ray_keeps_the_same_round_after_a_divergence(tmp_path, shared_ray, diverging):
    on_ray = run(tmp_path / "ray", algorithm=diverging, **{"runtime.backend": "ray", "runtime.actors": 2})
    assert outcome(on_ray) == outcome(run(tmp_path / "local", algorithm=diverging))

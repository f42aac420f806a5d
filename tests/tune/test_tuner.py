"""Sweeps on real Ray Tune. Each actor takes seconds to start, so each test checks several things."""

import json
import math
import os
import signal
import threading
import time
from ast import literal_eval
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import yaml
from ray import tune as ray_tune
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.runner.footprint import Footprint
from rayfl.runner.resources import ResourcePlan
from rayfl.tune.trainables import trial_plan, trials_in_memory
from rayfl.tune.tuner import AshaForEachMethod
from tests.support import command
from tests.tune.support import DIVERGING, EXPERIMENT, RATES, ROOT, grid, outcomes, plan, rows

pytestmark = pytest.mark.slow

ON_RAY = {"runtime.backend": "ray"}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def cluster(shared_ray):
    """The tests' Ray, which must be left running, and with no more actors or reservations than it had."""

    def alive():
        groups = ray.util.placement_group_table().items()
        return {key for key, group in groups if group["state"] != "REMOVED"} | {
            key for key, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"
        }

    before = alive()
    yield
    wait_until(lambda: alive() <= before)


def reported(result):
    """What Tune was told, by the folder of each trial."""
    return {
        path.parent.name: [json.loads(line) for line in path.read_text().splitlines()]
        for path in result.path.glob("tune/*/*/result.json")
    }


def test_tune_gives_the_same_bits_shares_stages_and_outlives_a_dead_process(cluster, study, notes):
    faults = grid("die once", "raise")
    methods = {
        "a/b [x] 5%": {"space": {"train.lr": grid(0.05, DIVERGING)}},
        "ft": {"set": {"personalize": "ft"}, "space": {"personalize.epochs": grid(1, 2, 3)}},
        "faults": {"set": {"algorithm.knob": 1}, "space": {"algorithm.fault": faults}},
    }
    model = {"name": "mlp", "hidden": [12], "dropout": 0.1}
    given = plan({"algorithm": notes.method(), "model": model, "engine": "auto"}, methods=methods, seeds=[1])
    result = study(given, "out [1] 5%", overrides=ON_RAY | {"concurrency": 2})
    played = notes.take("rounds")
    assert sorted(line for line in played if line[0] == "0") == ["0 1", "0 1", "0 2", "0 2", "0 3", "0 3"]
    assert (notes.path / "no die once").exists()

    here = study(given, "here")
    assert rows(result.trials, "status") == ["finished", "diverged", *["finished"] * 4, "failed"]
    assert outcomes(result) == outcomes(here)
    assert result.results.drop_columns("training/seconds") == here.results.drop_columns("training/seconds")

    told = reported(result)
    assert told.keys() == {
        Path(f).name for part in (result.trials, result.results) for f in rows(part, "folder")
    }
    assert not [key for results in told.values() for one in results for key in one if "test" in key]
    for folder, score in rows(result.trials, "folder", "score"):
        last = told[Path(folder).name][-1]["val/local"]
        assert math.isnan(last) if score is None else last == score
    first = rows(result.trials, "folder")[0]
    [in_tune] = result.path.glob("tune/*/a%2Fb*seed1*")
    assert "ray/tune/val/local" in EventAccumulator(str(in_tune)).Reload().Tags()["scalars"]
    curve = EventAccumulator(str(result.path / first / "tensorboard")).Reload().Scalars("val/local")
    assert [point.step for point in curve] == [1, 2, 3]


def test_asha_stops_only_the_poor_trials_that_it_can_judge(cluster, study, notes):
    poor_last = {"train.lr": grid(0.3, 0)}
    methods = {
        "plain": {"space": poor_last},
        "warm": {"set": {"algorithm": notes.method(warmup_rounds=3)}, "space": poor_last},
        "ft": {"set": {"personalize": {"name": "ft", "epochs": 1}, "train.epochs": 2}, "space": poor_last},
        "poor": {"space": {"train.lr": grid(0.0001)}},
    }
    given = plan({"rounds": 6}, methods=methods, scheduler="asha", seeds=[1, 2, 3], concurrency=1)
    result = study(given, "out", overrides=ON_RAY)
    assert rows(result.trials, "method", "status", "rounds") == [
        *[("plain", "finished", 6), ("plain", "stopped", 1)],
        *[("warm", "finished", 6), ("warm", "stopped", 4)],
        *[("ft", "finished", 6)] * 2,
        ("poor", "finished", 6),
    ]
    assert set(rows(result.results, "status", "rounds")) == {("finished", 6)}
    assert any("ASHA stops no trial that has a personalizer" in text for text in result.summary["notices"])
    assert outcomes(study(given, "out", overrides=ON_RAY)) == outcomes(result)
    assert len(list(Path("out/tune").iterdir())) == 1  # nothing was left to run


def test_asha_judges_a_trial_once_at_each_rung_that_it_reaches():
    scheduler = AshaForEachMethod("val/loss", "min")

    def decisions(name, losses, is_search=True):
        trial = SimpleNamespace(trial_id=name, config={"method": "m", "is_search": is_search})
        scheduler.on_trial_add(None, trial)
        results = [{"progress": at, "round": at, "val/loss": loss} for at, loss in losses.items()]
        return [scheduler.on_trial_result(None, trial, result) for result in results]

    assert decisions("coarse", {40: 2, 80: 1}) == ["CONTINUE"] * 2
    assert decisions("fine", {5: 9, 10: 3, 20: 9, 30: 2.5}) == ["CONTINUE"] * 3 + ["STOP"]
    assert decisions("run", {10: 9}, is_search=False) == decisions("late", {10: math.nan}) == ["CONTINUE"]
    assert scheduler.stopped == {"fine": 30}


def test_four_trials_of_two_actors_take_turns_on_one_gpu(cluster, tune, notes):
    given = plan({"algorithm": notes.method("OnGpu")}, space={"train.lr": grid(0.01, 0.02, 0.03, 0.04)})
    result = tune(given, overrides=ON_RAY | {"runtime.actors": 2, "runtime.gpus_per_actor": 0.5})
    places = [literal_eval(line) for line in set(notes.take("places"))]
    assert [(list(map(int, gpus)), shares) for _, gpus, shares in places] == [([0], [0.5, 0.5])] * 2
    here = tune(given, overrides={"algorithm": "fedavg"})
    assert rows(result.trials, "fingerprint", "score") == rows(here.trials, "fingerprint", "score")


@pytest.mark.parametrize(
    ("runtime", "threads", "gpus", "room"),
    [({}, 1, 0.25, 4), ({"gpus_per_actor": 0.3}, 1, 0.3, 3), ({"gpus_per_actor": 0, "actors": 2}, 2, 0, 2)],
)
def test_how_many_trials_fit(shared_ray, runtime, threads, gpus, room):
    reserved, at_once = trial_plan(read_experiment({"runtime": runtime}).runtime, threads)
    assert (reserved.gpus, at_once) == (gpus, room)


@pytest.mark.parametrize(("actors", "fitting"), [(1, 3), (2, 1)])
def test_trials_are_limited_by_the_memory_that_processes_may_use(shared_ray, monkeypatch, actors, fitting):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    footprints = [Footprint(data, 0, 0, 10**8, 4 * 10**8, 0, 0) for data in (0, 10**8)]
    assert trials_in_memory(ResourcePlan(actors, 1, 0), footprints) == fitting


@pytest.mark.parametrize(
    ("overrides", "need"),
    [
        ({"runtime.actors": 9}, "9 client actors, each with 1 CPU,"),
        (
            {"runtime.actors": 2, "runtime.gpus_per_actor": 0.6},
            "2 client actors, each with 1 CPU and 0.6 GPU,",
        ),
        ({"methods.fedavg.set.engine": {"name": "loop", "threads": 9}}, "1 client actor, each with 9 CPU,"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused(cluster, tune, tmp_path, overrides, need):
    with pytest.raises(rayfl.InputError, match=f"needs {need} but the cluster's 8 CPUs and 1 GPUs"):
        tune(plan(space=RATES), overrides=ON_RAY | overrides)
    assert not list(tmp_path.iterdir())


def test_your_own_tuner_with_your_own_model(cluster, run, tmp_path):
    file = ROOT / "examples/own_model/experiment.yaml"
    changes = {"rounds": 2, "eval.every": 1, "personalize.epochs": 1, "personalize.lp_epochs": 1}
    changes["runtime.gpus_per_actor"] = 0  # the cluster's GPU would change the engine
    results = ray_tune.Tuner(
        rayfl.trainable(os.path.relpath(file), out="mine"),
        param_space=changes | {"train": {"lr": ray_tune.grid_search([0.0, 0.05, DIVERGING])}},
        tune_config=ray_tune.TuneConfig(
            metric="val/average", mode="max", reuse_actors=True, max_concurrent_trials=1
        ),
        run_config=ray_tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0),
    ).fit()
    best = results.get_best_result()
    assert best.config["train"] == {"lr": 0.05}
    alone = run(read_experiment(file, changes))
    assert best.metrics["fingerprint"] == alone.fingerprint
    assert best.metrics["val/average"] == alone.results["lp_ft"]["val"]["average"]
    assert Path(best.metrics["folder"]).parent == tmp_path / "mine/trials"
    assert best.metrics_dataframe["federated/val/local"].count() == 2
    assert ["diverged" in str(error) for error in results.errors] == [True]


def test_your_own_tuner_does_not_wait_for_what_cannot_fit(cluster, tmp_path):
    tuner = ray_tune.Tuner(
        rayfl.trainable(EXPERIMENT | {"runtime": {"actors": 9}}),
        run_config=ray_tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    )
    with pytest.raises(rayfl.InputError, match="a trial needs 9 client actors"):
        tuner.fit()


def hanging(notes):
    """A sweep whose third trial never ends, until the fault is mended."""
    space = {"algorithm.fault": grid("", "hang"), "train.lr": grid(0.01, 0.1)}
    runtime = {"gpus_per_actor": 0, "checkpoint_seconds": 0}
    return plan({"algorithm": notes.method(), "runtime": runtime}, space=space, concurrency=1)


def test_an_interrupt_leaves_nothing_in_the_callers_ray(cluster, tune, notes):
    def interrupt():
        wait_until((notes.path / "hanging").exists)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps it, with all of Tune's state
            tune(hanging(notes), "out", overrides={"space.algorithm.fault": grid("hang")})
    finally:
        signal.signal(signal.SIGINT, handler)
    [trial] = notes.take("hanging")
    wait_until(lambda: not psutil.pid_exists(int(trial)))
    assert "To resume" in kept.value.__notes__[0]


@pytest.mark.parametrize(
    ("how", "backend"), [(signal.SIGINT, "ray"), (signal.SIGKILL, "ray"), (signal.SIGKILL, "local")]
)
def test_a_command_ended_in_the_middle_leaves_no_process_and_resumes(tune, notes, how, backend):
    Path("s.yaml").write_text(yaml.safe_dump(hanging(notes)))

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    arguments = "tune", "s.yaml", f"runtime.backend={backend}", "--out", "out"
    with command(*arguments, process_group=0) as process:
        try:
            wait_until(lambda: (notes.path / "hanging").exists() or process.poll() is not None)
            family = psutil.Process(process.pid).children(recursive=True)
            (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
            output = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    wait_until(lambda: all(map(is_gone, family)))
    if how == signal.SIGINT:
        assert process.returncode == 130
        assert "Interrupted. Finished trials are saved. To resume, add --out" in output
        assert "Traceback" not in output
    assert rows(rayfl.load_sweep("out").trials, "status") == ["finished"] * 2 + ["pending"] * 2

    notes.mend("hang")
    notes.take("rounds")
    resumed = tune("s.yaml", "out", overrides={"runtime.backend": "local"})
    assert notes.take("rounds") == ["0 2", "0 3", "0 1", "0 2", "0 3"]
    assert outcomes(resumed) == outcomes(tune("s.yaml", "whole", overrides={"runtime.backend": "local"}))

"""Runs on the session's Ray. Actors take seconds to start, so the tests share them."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import ray

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.config.schema import Runtime
from rayfl.distributed.backend import ray_backend, ship_user_code
from rayfl.distributed.driver_actor import drive
from rayfl.distributed.lines import ActorLine
from rayfl.distributed.local_exchange import SharedPacket
from rayfl.distributed.parcels import Parcel
from rayfl.distributed.pool import ActorPool
from rayfl.distributed.sums import PendingSums
from rayfl.distributed.transport import StoredState
from rayfl.runner.backends import LocalBackend
from rayfl.runner.resources import Needs, ResourcePlan
from rayfl.storage.client_store import ClientStore
from rayfl.storage.folder import RunFolder
from rayfl.storage.shared_memory import SharedFile, SharedMemory
from rayfl.storage.shared_states import SharedState
from tests.support import MLP, RANDOM, small

pytestmark = pytest.mark.slow

OWN = """
import os, signal, threading, time
from pathlib import Path

import rayfl
import ray
import torch
from torch import nn

from beside_own import Scaled

HERE = Path(__file__).parent

def build(classes, width):
    return nn.Sequential(nn.Flatten(), Scaled(36, width), nn.ReLU(), nn.Linear(width, classes))

def unpicklable():
    module = build(4, 3)
    module.lock = threading.Lock()
    return module

class Counting(rayfl.FedAvg):
    step: int = 1

    def train(self, client):
        client.fit()
        client.state["visits"] = client.state.get("visits", 0) + self.step

class Twice(rayfl.Personalizer):
    def personalize(self, client):
        client.fit("head", epochs=2)
        client.fit(epochs=1)

class Signing(rayfl.FedAvg):
    def train(self, client):
        client.fit()
        share = ray.get_runtime_context().get_assigned_resources()["GPU"]
        (HERE / f"{client.index}.txt").write_text(f"{os.getpid()} {share}")

class Mortal(Counting):
    def train(self, client):
        super().train(client)
        if client.round == 2 and client.index == 3 and (HERE / "doom").exists():
            (HERE / "doom").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

class Stalling(Counting):
    def train(self, client):
        super().train(client)
        if (client.round, client.index) == (2, 3) and (HERE / "stall").exists():
            (HERE / "stall").unlink()
            os.kill(os.getpid(), signal.SIGSTOP)

class Swelling(rayfl.FedAvg):
    def train(self, client):
        client.fit()
        size = 10**6 if client.round in (3, 4) else 1
        client.send_sum("wide", {"numbers": torch.rand(size, generator=client.generator("wide"))})

    def update(self, server):
        super().update(server)
        server.log["wide"] = float(server.received["wide"]["numbers"][-1])

class Slow(rayfl.FedAvg):
    def train(self, client):
        for _ in range(25):
            client.fit()
            time.sleep(0.2)

class Slipping(rayfl.FedAvg):
    def train(self, client):
        if client.round == 2 and client.index > 2:
            raise LookupError(f"client {client.index} slipped")
        client.fit()

class Diverging(rayfl.FedAvg):
    def train(self, client):
        client.fit(lr=1e30 if (client.round, client.index) == (2, 3) else 0.05, epochs=3)
"""
BESIDE = """
from torch import nn

class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """The user's file, in a folder that no actor can import from."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "own.py").write_text(OWN)
    (folder / "beside_own.py").write_text(BESIDE)
    return folder / "own.py"


@pytest.fixture(scope="module")
def four_actors(shared_ray):
    with ray_backend(Runtime(actors=4, gpus_per_actor=0.25), Needs(1, 4, 200e6)) as backend:
        yield backend


@dataclass
class SomeActors:
    """A driver in this process, over the first few of a backend's client actors.

    It would wait a minute for an actor that has been replaced, so its tests come before those that kill one.
    """

    backend: object
    count: int

    def run(self, prepared, folder):
        ship_user_code()
        pool = ActorPool(self.backend.client_actors[: self.count], self.backend.plan)
        return drive(pool, prepared, Parcel.of(prepared, prepared.job.federation.x), folder)


def outcome(result):
    log = result.rounds.drop_columns(["seconds", "elapsed"]).to_pylist()
    return result.fingerprint, result.summary["fingerprints"], result.results, result.clients.to_pylist(), log


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
def test_the_number_of_actors_changes_no_bit(engine, run, four_actors):
    changes = {"data.partition.clients": 11, "clients_per_round": 10, "engine.name": engine, "eval.every": 2}
    experiment = small(RANDOM, changes, algorithm="scaffold", personalize={"name": "ft", "epochs": 1})
    expected = outcome(run(experiment))
    for backend in (*(SomeActors(four_actors, count) for count in (1, 2, 3)), four_actors):
        assert outcome(run(experiment, on=backend)) == expected


def test_four_clients_each_have_their_own_actor_and_a_quarter_of_a_gpu(run, four_actors, own):
    changes = {"data.partition.clients": 4, "clients_per_round": 4, "engine.cohort_size": 1}
    run(small(changes, algorithm=f"{own}:Signing", rounds=1), on=four_actors)
    processes, shares = zip(*((own.parent / f"{c}.txt").read_text().split() for c in range(4)), strict=True)
    assert four_actors.plan == ResourcePlan(actors=4, cpus=1, gpus=0.25)
    assert len({*processes, str(os.getpid())}) == 5
    assert shares == ("0.25",) * 4


def test_a_clients_state_follows_it_from_actor_to_actor(run, two_actors, own):
    changes = {"data.source.samples": 1000, "data.partition": {"clients": 50}, "clients_per_round": 5}
    result = run(small(MLP, changes, algorithm=f"{own}:Counting", rounds=20), on=two_actors)
    state, _ = RunFolder(result.path).checkpoints.restore(pytest.fail)
    counted = [int(state.clients.get(client, {}).get("state/visits", 0)) for client in range(50)]
    assert counted == result.clients["visits"].to_pylist()[:50]
    assert sum(counted) == 100
    assert max(counted) > 2


@pytest.mark.parametrize("place", ["shared memory", "the object store"])
@pytest.mark.parametrize("memory_mb", [1, 1000])
def test_large_states_change_no_bit_wherever_they_lie(place, memory_mb, run, four_actors, monkeypatch):
    changes = {"model.hidden": [1000], "runtime.state_memory_mb": memory_mb, "eval.every": 2}
    experiment = small(MLP, changes, algorithm="scaffold", rounds=6)
    expected, kinds, draft = outcome(run(experiment)), set(), ClientStore.draft
    if place == "the object store":
        monkeypatch.setattr(SharedMemory, "create", lambda: None)
    monkeypatch.setattr(ClientStore, "draft", lambda *a: kinds.update(map(type, a[1].values())) or draft(*a))
    assert outcome(run(experiment, on=SomeActors(four_actors, 3))) == expected
    assert kinds == {SharedState if place == "shared memory" and sys.platform == "linux" else StoredState}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Ray's object store")
@pytest.mark.parametrize("fault", [None, "out of reach", "too small"])
def test_models_and_sums_pass_through_shared_memory_if_they_can(fault, run, four_actors, monkeypatch):
    experiment = small(MLP, {"model.hidden": [1000]}, algorithm="scaffold", rounds=6)
    expected, kinds, lend, arrive = outcome(run(experiment)), set(), SharedMemory.lend, PendingSums.arrive
    send = ActorLine.send
    changes = {"out of reach": {"file": SharedFile("/proc/self/fd/absent", 0)}, "too small": {"room": 9}}
    monkeypatch.setattr(SharedMemory, "lend", lambda *a: lend(*a)._replace(**changes.get(fault, {})))
    monkeypatch.setattr(PendingSums, "arrive", lambda *a: kinds.add(type(a[1].place)) or arrive(*a))
    monkeypatch.setattr(ActorLine, "send", lambda *a: kinds.add(ActorLine) or send(*a))
    assert outcome(run(experiment, on=SomeActors(four_actors, 3))) == expected
    assert kinds == ({ray.ObjectRef} if fault else {SharedPacket, ActorLine})


def test_sums_that_outgrow_shared_memory_change_no_bit(run, four_actors, own):
    experiment = small(MLP, algorithm=f"{own}:Swelling", rounds=6)
    assert outcome(run(experiment, on=SomeActors(four_actors, 3))) == outcome(run(experiment))


def test_a_killed_actor_is_replaced_and_its_work_done_again(run, four_actors, own, monkeypatch):
    experiment, notices = small(RANDOM, algorithm=f"{own}:Mortal", clients_per_round=7), []
    expected = outcome(run(experiment))
    monkeypatch.setattr("rayfl.report.terminal.Display.notice", lambda _, text: notices.append(text))
    (own.parent / "doom").touch()
    assert outcome(run(experiment, on=four_actors)) == expected
    assert sum("died. It was replaced" in notice for notice in notices) == 1


def test_a_hung_actor_is_replaced_but_a_slow_one_is_not(run, four_actors, own, monkeypatch):
    experiment, notices = small(MLP, algorithm=f"{own}:Stalling", clients_per_round=7), []
    expected, impatient = outcome(run(experiment)), {"runtime.timeout_seconds": 2}
    monkeypatch.setattr("rayfl.report.terminal.Display.notice", lambda _, text: notices.append(text))
    run(small(MLP, impatient, algorithm=f"{own}:Slow", rounds=1, clients_per_round=1), on=four_actors)
    assert not [notice for notice in notices if "replaced" in notice]
    (own.parent / "stall").touch()
    assert outcome(run(read_experiment(experiment, impatient), on=four_actors)) == expected
    assert any("drew no batch for 2 s. It was replaced" in notice for notice in notices)


@pytest.mark.parametrize(
    ("algorithm", "error", "status", "message"),
    [
        (
            "Slipping",
            rayfl.RunError,
            "failed",
            r'own.py", line \d+, in train\n.*\nLookupError: client \d slipped',
        ),
        ("Diverging", rayfl.DivergenceError, "diverged", "^client 3 diverged in round 2: tensor"),
    ],
)
def test_a_failure_on_an_actor_reads_as_it_does_in_process(
    algorithm, error, status, message, run, two_actors, own, tmp_path
):
    endings = set()
    for number, backend in enumerate((LocalBackend(), two_actors)):
        with pytest.raises(error, match=message) as failure:
            run(
                small(MLP, algorithm=f"{own}:{algorithm}", clients_per_round=7),
                tmp_path / str(number),
                backend,
            )
        result = rayfl.load(tmp_path / str(number))
        assert (type(failure.value), result.status, result.summary["rounds"]) == (error, status, 1)
        endings.add(str(failure.value).splitlines()[-1])
    assert len(endings) == 1


def test_a_model_that_cannot_travel_is_refused_briefly(run, two_actors, own):
    with pytest.raises(rayfl.InputError, match=r"actors: cannot pickle '_thread.lock' object. Remove"):
        run(small(model=f"{own}:unpicklable"), on=two_actors)


def living_actors():
    return {key for key, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"}


def test_the_users_files_run_on_the_callers_ray_which_is_left_as_it_was(run, shared_ray, own, tmp_path):
    experiment = small(
        model={"name": f"{own}:build", "width": 5},
        algorithm={"name": f"{own}:Counting", "step": 2},
        personalize=f"{own}:Twice",
        runtime={"actors": 1, "gpus_per_actor": 0},
    )
    kept, actors = ray.put("the caller's"), living_actors()
    result = rayfl.run(experiment, tmp_path / "out", quiet=True)
    assert outcome(result) == outcome(run(experiment))
    assert list(result.results) == ["Counting", "Twice"]
    assert ray.get(kept) == "the caller's"
    assert living_actors() <= actors


def test_ten_runs_leave_no_actor_behind(shared_ray, own, tmp_path):
    """Every other one fails, in its second round."""
    before, ever = living_actors(), len(ray._private.state.actors())
    changes = {"runtime": {"actors": 1, "gpus_per_actor": 0}, "clients_per_round": 7, "rounds": 2}
    for number in range(5):
        assert rayfl.run(small(MLP, changes), tmp_path / f"sound {number}", quiet=True).status == "finished"
        assert living_actors() <= before
        with pytest.raises(rayfl.RunError, match="slipped"):
            rayfl.run(small(MLP, changes, algorithm=f"{own}:Slipping"), tmp_path / str(number), quiet=True)
        assert living_actors() <= before
    assert len(ray._private.state.actors()) == ever + 20  # a driver and a client actor for each
    assert ray.is_initialized()


def test_actors_that_are_ended_as_they_start_leave_none_behind(shared_ray):
    before = living_actors()
    for _ in range(10):
        with ray_backend(Runtime(actors=1, gpus_per_actor=0), Needs(1, 1, 200e6)):
            pass
    assert living_actors() <= before


@pytest.mark.parametrize(
    ("runtime", "message"),
    [
        ({"actors": 3, "gpus_per_actor": 0.5}, "do not fit"),
        ({"address": "elsewhere"}, "already connected to Ray"),
    ],
)
def test_a_run_that_ray_cannot_host_leaves_no_folder(runtime, message, shared_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rayfl.InputError, match=message):
        rayfl.run(small(runtime=runtime), quiet=True)
    assert not list(Path().iterdir())

"""Components on the seams of a round work with any algorithm, and need no change to the round itself."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest
import torch

import rayfl
from rayfl.core.uploads import Upload
from rayfl.simulation.aggregation import Aggregator, UpdateStep
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.participation import Group, Sampler, Selection
from rayfl.simulation.rounds import conclude, first_state
from tests.support import MLP, Simulation, assert_close, assert_same_bits, small

engines = pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])


def simulation_with(changes=None, **components):
    job = replace(Simulation.of(small(MLP, changes or {})).job, **components)
    return Simulation(job, first_state(job), LocalExecutor(job, use_gpu=False), [])


@dataclass
class Affine(UpdateStep):
    """Clients send factor·w + shift, and the server undoes it. Two of these do not commute."""

    factor: float
    shift: float

    def on_client(self, client, uploads, start):
        sent = uploads["weights"]
        tensors = {name: self.factor * tensor + self.shift for name, tensor in sent.formed().items()}
        return uploads | {"weights": Upload("mean", tensors, sent.weight)}

    def on_server(self, server):
        received = server.received["weights"]
        server.received["weights"] = {name: (t - self.shift) / self.factor for name, t in received.items()}


class HalfOfTheBias(UpdateStep):
    """Sends half the change of one tensor, and counts on both sides."""

    def start(self, server):
        server.state["seen"] = 0

    def on_client(self, client, uploads, start):
        client.state["sent"] = client.state.get("sent", 0) + 1
        bias = (uploads["weights"].formed()["head.bias"] + start["head.bias"]) / 2
        return {"weights": Upload("mean", {"head.bias": bias}, uploads["weights"].weight)}

    def on_server(self, server):
        server.state["seen"] += len(server.participants)


class Median(Aggregator):
    def add(self, totals, client, key, upload):
        totals.add(client, key, Upload("each", upload.formed()))

    def combine(self, totals, server):
        sent = list(totals.each.pop("weights").values())
        return {
            "weights": {name: torch.stack([one[name] for one in sent]).median(0).values for name in sent[0]}
        }


@engines
@pytest.mark.parametrize("algorithm", ["fedadam", "fedper", "scaffold"])
def test_the_server_halves_run_in_reverse_and_before_the_algorithms_update(algorithm, engine):
    changes = {"algorithm": algorithm, "engine.name": engine}
    if algorithm == "fedadam":
        changes["algorithm.server.tau"] = 0.1
    stepped = simulation_with(changes, update_steps=(Affine(2, 0), Affine(1, 1))).play(2)
    assert_close(stepped.weights, simulation_with(changes).play(2).weights)


@engines
def test_a_step_decides_what_travels_and_keeps_its_state_with_the_round(engine):
    plain = simulation_with({"engine.name": engine}).play()
    stepped = simulation_with({"engine.name": engine}, update_steps=(HalfOfTheBias(),)).play()
    initial = plain.job.initial
    assert_close(
        stepped.weights, initial | {"head.bias": (plain.weights["head.bias"] + initial["head.bias"]) / 2}
    )
    assert stepped.log[0]["bytes_up"] == 5 * initial["head.bias"].nbytes

    state = stepped.play(2).state
    assert state.server["seen"] == 15
    assert [stepped.client_state(client).get("sent", 0) for client in range(7)] == state.visits.tolist()


def test_a_step_that_spoils_an_update_is_caught_like_any_divergence():
    with pytest.raises(rayfl.DivergenceError, match="diverged in round 1"):
        simulation_with(update_steps=(Affine(torch.nan, 0),)).play()


@engines
def test_an_aggregator_replaces_the_mean(engine):
    local = simulation_with({"engine.name": engine, "algorithm": "local"}).play()
    trained = [local.private_weights(client) for client in local.state.clients]
    median = simulation_with({"engine.name": engine}, aggregator=Median()).play()
    assert_close(
        median.weights, {n: torch.stack([w[n] for w in trained]).median(0).values for n in trained[0]}
    )


def test_a_sampler_chooses_the_clients_and_the_model_that_each_starts_from():
    plain = simulation_with({"algorithm": Recording()})
    oldest = plain.state.broadcast

    class Lagging(Sampler):
        def select(self, state, meter):
            groups = [Group(np.array([1, 2]), state.broadcast), Group(np.array([5]), oldest)]
            return Selection(np.array([1, 2, 5]), groups, downloads=2, columns={"late": 1})

    sampler = Lagging(*(getattr(plain.job.sampler, field.name) for field in fields(Sampler)))
    lagging = simulation_with({"algorithm": Recording()}, sampler=sampler).play()
    newest = lagging.weights["head.bias"]
    row = lagging.play().log[-1]

    assert not newest.equal(oldest.weights["head.bias"])
    assert_same_bits(lagging.client_state(1)["start"], newest)
    assert_same_bits(lagging.client_state(5)["start"], oldest.weights["head.bias"])
    assert lagging.state.visits.tolist() == [0, 2, 2, 0, 0, 2, 0]
    assert (row["participants"], row["late"], 3 * row["bytes_down"]) == (3, 1, 2 * row["bytes_up"])


class Recording(rayfl.FedAvg):
    def train(self, client):
        client.state["start"] = client.weights["head.bias"]
        client.fit()


def test_a_closing_phase_passes_through_the_steps_too():
    class Counting(UpdateStep):
        def on_client(self, client, uploads, start):
            return uploads | {"keys": Upload("sum", dict.fromkeys(uploads, torch.tensor(1)))}

        def on_server(self, server):
            server.state["keys"] = server.received["keys"]

    simulation = simulation_with({"algorithm": "ccvr"}, update_steps=(Counting(),)).play()
    assert simulation.state.server == {"keys/weights": 5}
    conclude(simulation.job, simulation.state, simulation.executor)
    assert simulation.state.server == {"keys/moments": 7}

import math

import pytest
import torch

import rayfl
from rayfl.core.errors import InputError
from rayfl.core.tensors import as_vector
from rayfl.simulation.compression import ERROR, Quantize, TopK
from tests.simulation.support import EVERYONE, begun, column, next_change, next_shift, shifting
from tests.support import assert_close, assert_same_bits, simulate


@pytest.mark.parametrize("bits", [1, 4, 8])
def test_a_quantized_entry_errs_by_less_than_a_level_and_is_unbiased(bits):
    generator = torch.Generator().manual_seed(0)
    tensor = torch.randn(50, generator=generator)
    level = (tensor.max() - tensor.min()) / (2**bits - 1)
    draws = torch.stack([Quantize(bits=bits).compress({"w": tensor}, generator)[0]["w"] for _ in range(2000)])
    assert (draws - tensor).abs().max() < level
    assert len(draws.unique()) <= 2**bits
    assert (draws.mean(0) - tensor).abs().max() < 4 * level / 2 / 2000**0.5


def test_a_constant_tensor_is_exact():
    update = {"flat": torch.full((3, 2), 0.3), "single": torch.tensor(-2.0)}
    assert_same_bits(Quantize(bits=1).compress(update, torch.Generator())[0], update)


def test_top_k_breaks_ties_towards_the_lower_index_over_all_tensors():
    update = {"a": torch.tensor([1.0, -2, 2]), "b": torch.tensor([[2.0, -5]])}
    sent, _ = TopK(share=0.6).compress(update, torch.Generator())
    assert as_vector(sent).tolist() == [0, -2, 2, 0, -5]


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper", "scaffold"])
def test_top_k_of_everything_changes_nothing(algorithm):
    whole = simulate(algorithm=algorithm, compression={"name": "top_k", "share": 1})
    assert_close(whole.weights, simulate(algorithm=algorithm).weights)


class ThreeTwoOne(rayfl.FedAvg):
    def train(self, client):
        client.load({"head.bias": client.weights["head.bias"] + torch.tensor([3.0, 2, 1])})
        client.send_weights("head.bias", weight=1)


def test_error_feedback_sends_later_what_it_has_held_back():
    top_one = {"name": "top_k", "share": 0.33}
    simulation = begun(EVERYONE, {"data.source.classes": 3}, algorithm=ThreeTwoOne(), compression=top_one)
    for expected in ([3.0, 0, 0], [0, 4.0, 0], [6.0, 0, 0]):
        before = simulation.weights["head.bias"]
        assert_close(simulation.play().weights["head.bias"] - before, torch.tensor(expected))
    assert_close(simulation.client_state(0)[ERROR], torch.tensor([0.0, 2, 3]))


def test_the_error_changes_only_if_the_upload_arrives():
    simulation = begun(EVERYONE, {"conditions.dropout": 0.5}, compression="top_k").play()
    has_error = [ERROR in simulation.client_state(client) for client in range(7)]
    assert has_error == (simulation.state.visits > 0).tolist()
    assert set(has_error) == {True, False}


@pytest.mark.parametrize(
    ("compression", "expected"),
    [
        (None, 796_840),
        ({"name": "quantize", "bits": 8}, 199_258),
        ({"name": "quantize", "bits": 4}, 99_653),
        ({"name": "top_k", "share": 0.01}, 12_457),
        ({"name": "top_k", "share": 0.5}, 4 * 99_605 + math.ceil(199_210 / 8)),
    ],
)
def test_the_bytes_of_an_mlp(compression, expected):
    shape = {"data.source.features": 784, "data.source.classes": 10, "model.hidden": [200, 200]}
    [row] = begun(shape, shifting(), clients_per_round=2, compression=compression).play().log
    assert (row["bytes_up"], row["bytes_down"]) == (2 * expected, 2 * 796_840)


def test_buffers_travel_whole():
    plain, sparse = (simulate(rounds=1, compression=one) for one in (None, {"name": "top_k", "share": 1e-9}))
    buffers = {name: plain.weights[name] for name in plain.job.network.layout.buffers()}
    assert_close({name: sparse.weights[name] for name in buffers}, buffers)
    assert column(sparse, "bytes_up") == [5 * (sum(one.nbytes for one in buffers.values()) + 4 + 2)]


class Halving(rayfl.Compressor):
    result: str = "right"

    def compress(self, update, generator):
        halves = {name: tensor.mul_(0.5) for name, tensor in update.items()}
        flat = {name: tensor.flatten() for name, tensor in halves.items()}
        return {"right": (halves, 11), "alone": halves, "flat": (flat, 1), "bits": (halves, 1.5)}[self.result]


def test_a_compressor_of_ones_own_declares_its_bytes_and_gets_feedback():
    simulation = begun(EVERYONE, shifting([1] * 7), compression=Halving(error_feedback=True))
    assert [next_shift(simulation) for _ in range(3)] == pytest.approx([0.5, 0.75, 0.875])
    assert column(simulation, "bytes_up") == [77] * 3


@pytest.mark.parametrize(
    ("result", "message"), [("alone", "a pair"), ("flat", "in the shape"), ("bits", "whole number")]
)
def test_a_wrong_result_is_named(result, message):
    with pytest.raises(InputError, match=f"Halving.compress must .*{message}"):
        begun(compression=Halving(result=result)).play()


def test_compression_does_not_hide_a_divergence():
    simulation = begun(EVERYONE, shifting(), compression={"name": "top_k", "error_feedback": False})
    vars(simulation.job.algorithm)["shifts"] = (0, 0, math.nan, 0, 0, 0, 0)
    with pytest.raises(rayfl.DivergenceError, match="client 2 diverged in round 1: its update"):
        next_change(simulation)


@pytest.mark.parametrize(("algorithm", "message"), [("fedselect", "masks"), ("fednova", "a form of its own")])
def test_an_algorithm_without_plain_weights_is_refused(algorithm, message):
    with pytest.raises(InputError, match=f"compression: {algorithm} .*{message}"):
        begun(algorithm=algorithm, compression="quantize")

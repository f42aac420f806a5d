"""The stand-in refuses what CUDA would, and counts what it should."""

import pytest
import torch
from torch import nn

from rayfl.checking.stand_in.counts import Counts, counting
from rayfl.core.transfers import copied_together, download_in_place
from rayfl.simulation.devices import pick_device
from tests.support import assert_same_bits

pytestmark = pytest.mark.counts


@pytest.fixture
def x():
    return torch.arange(6.0).view(2, 3).to(pick_device(use_gpu=True))


def backward_in_evaluation_mode(x):
    nn.LSTM(3, 2).to(x.device).eval()(x)[0].sum().backward()


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.cat([x, torch.ones(1, 3)]), "same device"),
        (lambda x: torch.ones(()).add_(x.sum()), "same device"),
        (lambda x: torch.ones(9)[x.long()], "same device"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: x.numpy(), "to numpy"),
        (backward_in_evaluation_mode, "training mode"),
    ],
)
def test_it_refuses(slip, message, x):
    with pytest.raises((RuntimeError, TypeError), match=message):
        slip(x)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: x.T[1:].unsqueeze(0), Counts(0, 0)),
        (lambda x: (x * torch.tensor(2.0)).exp_(), Counts(2, 0)),
        (lambda x: x.sum().item(), Counts(1, 1)),
        (lambda x: x.new_tensor([1.0]), Counts(0, 1)),
        (lambda x: x[torch.tensor([1])], Counts(1, 1)),
        (lambda x: x.cpu(), Counts(0, 1)),
    ],
)
def test_it_counts(work, expected, x):
    with counting() as counts:
        work(x)
    assert counts == expected


def test_tensors_of_any_kind_go_there_and_back_in_one_copy_each_way(x):
    base = torch.arange(6.0).view(2, 3)
    groups = [
        {"a": base.T, "b": base > 2},
        {},
        {"c": torch.tensor(7), "d": torch.ones(0, 2), "e": base.half()},
    ]
    with counting() as counts:
        there = copied_together(groups, x.device)
        assert {tensor.device for group in there for tensor in group.values()} == {x.device}
        there[0]["a"].mul_(1)
        assert there[0]["b"]._version == 0
        download_in_place(there)
    assert_same_bits(there, groups)
    assert counts.copies == 2

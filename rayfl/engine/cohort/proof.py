"""Tries a model on the cohort engine before a run relies on it.

Tracing misses side effects, and an operation that looks across the batch would see the padding.
Neither raises an error, so the stacked model is compared with the real one on a few samples.
"""

import copy
import warnings

import torch
from torch import Tensor

from rayfl.core.randomness import seeded_torch
from rayfl.core.tensors import Tensors
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.program import Program, stacked
from rayfl.engine.cohort.rules import UnsupportedModelError
from rayfl.models.network import EVALUATION, TRAINING, Mode, Network


def obstacle(network: Network, examples: Tensor) -> str | None:
    """Why the cohort engine cannot run `network`, or None if it can."""
    try:
        with seeded_torch(0, "proof"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for mode in (EVALUATION, TRAINING):
                _compare(copy.deepcopy(network), mode, examples)
    except UnsupportedModelError as error:
        return str(error)
    except Exception as error:
        return f"its forward pass cannot be stacked ({str(error).splitlines()[0]})"
    return None


def _compare(network: Network, mode: Mode, examples: Tensor) -> None:
    size, random_state = len(examples) * 2 // 3, torch.get_rng_state()
    program = Program(network, mode)
    padded = _first_client(program, network, torch.stack([examples, examples.flip(0)]), [size, len(examples)])
    if not torch.equal(random_state, torch.get_rng_state()):
        raise UnsupportedModelError("it draws random numbers outside dropout")
    if not _agree(padded, _first_client(program, network, examples[None, :size], [size])):
        raise UnsupportedModelError("its output for a sample depends on the rest of the batch")
    if mode == EVALUATION or not program.draws_random_numbers:
        network.set_mode(mode)
        logits = network.module(examples[:size].clone())
        if not _agree(padded, {"": logits, **network.read(network.layout.buffers())}):
            raise UnsupportedModelError("its forward pass has effects that tracing does not see")


def _first_client(program: Program, network: Network, x: Tensor, sizes: list[int]) -> Tensors:
    """The first client's logits (under the empty name) and buffers, after a forward and a backward pass."""
    weights = stacked(network.tensors(), len(x))
    weights |= {name: weights[name].clone() for name in network.layout.buffers()}
    trained = [weights[name].requires_grad_() for name in network.layout.parameters()]
    logits = program(Pass(weights, sizes, [torch.Generator().manual_seed(0) for _ in sizes]), x).logits
    torch.autograd.grad(logits.sum(), trained, allow_unused=True)
    return {"": logits[0, : sizes[0]], **{name: weights[name][0] for name in network.layout.buffers()}}


def _agree(ours: Tensors, theirs: Tensors) -> bool:
    return all(
        ours[name].shape == tensor.shape
        and (ours[name].double() - tensor.double()).norm() <= 1e-3 * tensor.double().norm() + 1e-6
        for name, tensor in theirs.items()
    )

"""Tries a model on the cohort engine before a run relies on it.

Tracing misses side effects, `torch.no_grad` and custom backward passes, and an operation that looks across
the batch would see the padding. None of these raises an error, so the stacked model is compared with the
real one on a few samples.
"""

import copy
import warnings

import torch
from torch import Tensor, nn

from rayfl.core.randomness import global_states, seeded_torch
from rayfl.core.tensors import Tensors
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.program import Program, stacked
from rayfl.engine.cohort.rules import UnsupportedModelError
from rayfl.engine.optimizer import gradients_of
from rayfl.models.network import EVALUATION, TRAINING, Mode, Network


def unsupported_reason(network: Network, examples: Tensor) -> str | None:
    """Why the cohort engine cannot run `network`, or None if it can."""
    try:
        with seeded_torch(0, "proof"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for mode in (EVALUATION, TRAINING):
                _compare(copy.deepcopy(network), mode, examples)
    except UnsupportedModelError as error:
        return str(error)
    except Exception as error:
        return f"its forward pass cannot be stacked ({(str(error) or repr(error)).splitlines()[0]})"
    return None


def _compare(network: Network, mode: Mode, examples: Tensor) -> None:
    """Raises `UnsupportedModelError` unless the stacked model does what the real one does."""
    for layer in network.module.modules():
        if type(layer) in (nn.Dropout, nn.Dropout2d):
            layer.p = 0.0  # type: ignore[assignment]
    random_state = global_states()
    program = Program(network, mode)
    # Two clients, of which the first has a shorter batch, so the rest of its rows are padding.
    size = len(examples) * 2 // 3
    pair = torch.stack([examples, examples.flip(0)])
    padded, gradients = _first_client(program, network, pair, [size, len(examples)])
    if global_states() != random_state:
        raise UnsupportedModelError("it draws random numbers outside dropout")
    alone, _ = _first_client(program, network, examples[None, :size], [size])
    if not _agree(padded, alone):
        raise UnsupportedModelError("its output for a sample depends on the rest of the batch")

    network.set_mode(mode)
    network.set_trained(network.layout.parameters())
    live = network.tensors()
    logits = network.module(examples[:size].clone())
    real = gradients_of(_loss(logits), {name: live[name] for name in network.layout.parameters()})
    if gradients.keys() != real.keys():
        raise UnsupportedModelError("it stops gradients in a way that tracing does not see")
    if global_states() != random_state:
        return  # functional dropout, which the engines draw differently
    if not _agree(padded, {"": logits, **network.read(network.layout.buffers())}):
        raise UnsupportedModelError("its forward pass has effects that tracing does not see")
    # Rounding can tip a ReLU, and a bias before BatchNorm has only noise for a gradient: hence the slack.
    noise = 1e-4 * max((float(gradient.norm()) for gradient in real.values()), default=0)
    if not _agree(gradients, real, share=0.1, noise=noise):
        raise UnsupportedModelError("it changes gradients in a way that tracing does not see")


def _first_client(program: Program, network: Network, x: Tensor, sizes: list[int]) -> tuple[Tensors, Tensors]:
    """The first client's logits (under the empty name) and buffers after a pass; and its gradients."""
    weights = stacked(network.tensors(), len(x))
    weights |= {name: weights[name].clone() for name in network.layout.buffers()}
    trained = {name: weights[name].requires_grad_() for name in network.layout.parameters()}
    generators = [torch.Generator().manual_seed(0) for _ in sizes]
    logits = program(Pass(weights, sizes, generators), x).logits[0, : sizes[0]]
    gradients = {name: stack[0] for name, stack in gradients_of(_loss(logits), trained).items()}
    return {"": logits, **{name: weights[name][0] for name in network.layout.buffers()}}, gradients


def _loss(logits: Tensor) -> Tensor:
    """Every logit has its own weight, since a normalization may make their plain sum constant."""
    return (logits.flatten() * torch.arange(logits.numel()).cos()).sum()


def _agree(ours: Tensors, theirs: Tensors, share: float = 1e-3, noise: float = 1e-6) -> bool:
    return all(
        ours[name].shape == tensor.shape
        and (ours[name].double() - tensor.double()).norm() <= share * tensor.double().norm() + noise
        for name, tensor in theirs.items()
    )

"""One fit of several clients, on stacked weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from rayfl.core.tensors import Role, Tensors
from rayfl.engine.batching import padded
from rayfl.engine.cohort.fused import FusedLinear, can_fuse
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.losses import OwnLosses
from rayfl.engine.cohort.program import Program, stacked
from rayfl.engine.contract import Engine, Fit, Fitted
from rayfl.engine.optimizer import Optimizer, gradients_of
from rayfl.models.network import EVALUATION, Mode


class StackedFit:
    """The fits must agree in what they train and how, and come in order of falling step count.

    The clients that still have batches are then always the first few, so each step works on a prefix
    of the stacks, and a client that has finished is not touched again.
    """

    def __init__(self, engine: Engine, program: Callable[[Mode], Program], fits: list[Fit]) -> None:
        self._engine = engine
        self._program = program
        self._fits = fits
        first, network = fits[0], engine.network
        self._written = (*first.trained, *network.layout.buffers())
        frozen = {
            name: t for name, t in network.tensors().items() if network.layout.roles[name] is Role.FROZEN
        }
        self._stacks = stacked(frozen, len(fits)) | {name: self._stack(name) for name in first.weights}
        self._generators = [torch.Generator(engine.device).manual_seed(fit.seed) for fit in fits]

        # Corrections, masks and clipping belong to single clients, who then step one by one.
        self._one_by_one = bool(
            first.training.max_grad_norm or any(fit.correction or fit.mask for fit in fits)
        )
        self._optimizers = [Optimizer(fit.training, fit.correction) for fit in fits]
        self._fused: dict[str, FusedLinear] = {}
        if can_fuse(first.training) and not self._one_by_one and first.loss is None:
            fusable = [name for name in first.trained if name in program(first.mode).linear_weights]
            self._fused = {name: FusedLinear(self._stacks[name], first.training) for name in fusable}
        self._stepped = [name for name in first.trained if name not in self._fused]

    def run(self) -> list[Fitted]:
        fits, engine = self._fits, self._engine
        loss_sums = torch.zeros(len(fits), device=engine.device)
        active, weights = 0, {}
        for step in range(len(fits[0].batches)):
            batches = [fit.batches[step] for fit in fits if step < len(fit.batches)]
            if len(batches) != active:
                active = len(batches)
                weights = {
                    n: s[:active].detach().requires_grad_(n in self._stepped) for n, s in self._stacks.items()
                }
            sizes = [len(batch.rows) for batch in batches]
            x, y = engine.federation.samples(*padded(batches), engine.device)
            run = Pass(weights, sizes, self._generators[:active], dict(self._fused))
            losses = self._losses(run, x.unflatten(0, (active, -1)), y.view(active, -1))
            self._update(losses.sum(), {name: weights[name] for name in self._stepped})
            loss_sums[:active].addcmul_(losses.detach(), losses.new_tensor(sizes))
        return [
            Fitted({name: self._stacks[name][client] for name in self._written}, loss_sum)
            for client, loss_sum in enumerate(loss_sums.tolist())
        ]

    def _stack(self, name: str) -> Tensor:
        tensors = [fit.weights[name] for fit in self._fits]
        if name not in self._written and all(tensor is tensors[0] for tensor in tensors):
            return tensors[0].expand(len(tensors), *tensors[0].shape)
        return torch.stack(tensors)

    def _losses(self, run: Pass, x: Tensor, y: Tensor) -> Tensor:
        network, mode = self._engine.network, self._fits[0].mode
        if functions := [fit.loss for fit in self._fits if fit.loss is not None]:
            own = OwnLosses(network, lambda train: self._program(mode if train else EVALUATION), run)
            return own.compute(functions, x, y)
        logits = self._program(mode)(run, x).logits
        losses = network.task.losses(logits.flatten(0, 1), y.flatten()).view_as(y)
        return (losses * run.shares).sum(1) if run.is_padded else losses.mean(1)

    def _update(self, loss: Tensor, weights: Tensors) -> None:
        gradients = gradients_of(loss, weights | {name: layer.output for name, layer in self._fused.items()})
        for name, layer in self._fused.items():
            if name in gradients:
                layer.step(gradients.pop(name))
        if not self._one_by_one:
            self._optimizers[0].step(weights, gradients)
            return
        for client in range(len(next(iter(weights.values())))):
            own = [
                {name: stack.detach()[client] for name, stack in part.items()}
                for part in (weights, gradients)
            ]
            self._optimizers[client].step(own[0], own[1], self._fits[client].mask)

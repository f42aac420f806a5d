"""The loop engine: one client at a time, on the module itself. It runs any `nn.Module`."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from rayfl.core.client import Output
from rayfl.core.randomness import seed_torch
from rayfl.engine.contract import ClientWork, Fit, Fitted, Samples
from rayfl.engine.engine import Engine
from rayfl.engine.optimizer import Optimizer, gradients_of
from rayfl.engine.precision import Precision, autocast, widened
from rayfl.engine.step import Gradient, Request, RequestingStep
from rayfl.models.network import EVALUATION, Network

_NO_CHECKPOINTS = (
    "this method runs the model with stand-in weights, but activation checkpointing would recompute the "
    "forward pass without them, and give wrong gradients. Turn it off in the model."
)


class LoopEngine(Engine):
    def run(self, cohort: Sequence[ClientWork]) -> None:
        for work in cohort:
            work(lambda fit: self.fit([fit])[0])

    def train(self, network: Network, samples: Samples, fits: list[Fit]) -> list[Fitted]:
        return [self._train(network, samples, fit) for fit in fits]

    def _train(self, network: Network, samples: Samples, fit: Fit) -> Fitted:
        network.load(fit.weights)
        network.set_trained(fit.trained)
        network.set_mode(fit.mode)
        seed_torch(fit.seed)
        live = network.tensors()
        trained = {name: live[name] for name in fit.trained}
        written = [*fit.trained, *network.layout.buffers()]
        optimizer = Optimizer(fit.training, fit.correction, fit.rates, fit.after_step)

        loss_sum = torch.zeros((), device=self.device)
        snapshots = []
        for step, batch in enumerate(fit.batches, 1):
            x, y = samples(batch)
            loss = fit.training.flooded(_loss(network, fit, self.precision, x, y))
            optimizer.step(trained, gradients_of(loss, trained), fit.mask)
            loss_sum.add_(loss.detach(), alpha=len(batch.rows))
            if step in fit.snapshots:
                snapshots.append(network.read(written))
        return Fitted(network.read(written), loss_sum.item(), snapshots)


def _loss(network: Network, fit: Fit, precision: Precision, x: Tensor, y: Tensor) -> Tensor:
    if fit.loss is None:
        with autocast(precision, x.device):
            logits = network.logits(x)
        return network.task.losses(widened(logits), y).mean()
    weights = {name: tensor for name, tensor in network.tensors().items() if name in fit.weights}
    return fit.loss(RequestingStep(x, y, network, weights.copy, partial(_answer, network, fit, precision)))


def _answer(network: Network, fit: Fit, precision: Precision, request: Request) -> Any:
    if isinstance(request, Gradient):
        loss, tensors = request
        return list(torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True))
    # A forward pass writes to running statistics. Stand-ins must not change, and nor must the
    # statistics that an earlier pass has saved for its gradient.
    live = network.tensors()
    given = request.weights
    buffers = {name: given.get(name, live[name]).clone() for name in network.layout.buffers()}
    if not request.train:
        network.set_mode(EVALUATION)
    with (
        disable_saved_tensors_hooks(_NO_CHECKPOINTS) if given and request.tracked else nullcontext(),
        autocast(precision, request.x.device),
    ):
        logits, features = network.forward(request.x, given | buffers)
        output = Output(widened(logits), widened(features))
    if not request.train:
        network.set_mode(fit.mode)
    network.load({name: buffer for name, buffer in buffers.items() if name not in given})
    return output

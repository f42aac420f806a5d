"""The loop engine: one client at a time, on the module itself. It runs any `nn.Module`."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from rayfl.core.client import Loss, Output
from rayfl.core.randomness import seed_torch
from rayfl.core.tensors import Tensors
from rayfl.engine.batching import Batch
from rayfl.engine.contract import ClientWork, Fit, Fitted, Samples
from rayfl.engine.engine import Engine
from rayfl.engine.optimizer import Optimizer, gradients_of
from rayfl.engine.precision import Precision, autocast, widened
from rayfl.engine.step import Forward, Request, RequestingStep
from rayfl.models.network import EVALUATION, Network

_NO_CHECKPOINTS = (
    "this method runs the model with stand-in weights, but activation checkpointing would recompute the "
    "forward pass without them, and give wrong gradients. Turn it off in the model."
)


class StepResult(NamedTuple):
    loss: Tensor
    gradients: Tensors
    logits: Tensor | None  # if the model ran on the step's batch


class LoopEngine(Engine):
    def run(self, cohort: Sequence[ClientWork]) -> None:
        for work in cohort:
            work(lambda fit: self.fit([fit])[0])

    def train(self, network: Network, samples: Samples, fits: list[Fit]) -> list[Fitted]:
        return [self._train(network, samples, fit) for fit in fits]

    def passes(self, network: Network, fit: Fit) -> "ModulePasses":
        return ModulePasses(network, fit, self.precision)

    def _inputs(self, samples: Samples, batches: list[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        return map(samples, self.planned(batches))

    def _train(self, network: Network, samples: Samples, fit: Fit) -> Fitted:
        network.load(fit.weights)
        network.set_trained(fit.trained)
        network.set_mode(fit.mode)
        seed_torch(fit.seed)
        live = network.tensors()
        trained = {name: live[name] for name in fit.trained}
        written = [*fit.trained, *network.layout.buffers()]
        passes = self.passes(network, fit)
        optimizer = passes.optimizer()

        sums = torch.zeros(2, device=self.device)
        loss_sum, hits = sums
        snapshots, predicted, predicts_classes = [], 0, network.predicts_classes
        for step, (x, y) in enumerate(self._inputs(samples, fit.batches), 1):
            loss, gradients, logits = passes.step(x, y, trained)
            optimizer.step(trained, gradients, fit.mask)
            loss_sum.add_(loss, alpha=len(fit.batches[step - 1].rows))
            if predicts_classes and logits is not None:
                hits.add_((logits.argmax(1) == y).sum())
                predicted += len(y)
            if step in fit.snapshots:
                snapshots.append(network.read(written))
        total_loss, total_hits = sums.tolist()
        return Fitted(network.read(written), total_loss, snapshots, hits=total_hits, predicted=predicted)


class ModulePasses:
    """The forward passes of one fit, on the network that holds its weights."""

    step_type = RequestingStep

    def __init__(self, network: Network, fit: Fit, precision: Precision) -> None:
        self._network, self._fit, self._precision = network, fit, precision
        self._live = network.tensors()
        self._weights = {name: tensor for name, tensor in self._live.items() if name in fit.weights}
        self._batch_logits: Tensor | None = None

    def optimizer(self) -> Optimizer:
        return Optimizer(self._fit.training, self._fit.correction, self._fit.rates, self._fit.after_step)

    def step(self, x: Tensor, y: Tensor, trained: Tensors) -> StepResult:
        return self._step_with(self._fit.loss, x, y, trained)

    def _step_with(self, own_loss: Loss | None, x: Tensor, y: Tensor, trained: Tensors) -> StepResult:
        self._batch_logits = None
        if own_loss is None:
            self._batch_logits = self.logits(x)
            loss = self._network.losses(self._batch_logits, y).mean()
        else:
            loss = own_loss(self.step_type(x, y, self._network, self._weights.copy, self._answer))
        loss = self._fit.training.flooded(loss)
        return StepResult(loss.detach(), gradients_of(loss, trained), self._batch_logits)

    def _answer(self, request: Request) -> Any:
        if isinstance(request, Forward):
            output = self.forward(request)
            if request.predicts:
                self._batch_logits = output.logits
            return output
        loss, tensors = request
        return list(torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True))

    def logits(self, x: Tensor) -> Tensor:
        with autocast(self._precision, x.device):
            return widened(self._network.logits(x))

    def forward(self, request: Forward) -> Output:
        # A forward pass writes to running statistics. Stand-ins must not change, and nor must the
        # statistics that an earlier pass has saved for its gradient.
        network, given = self._network, request.weights
        buffers = {name: given.get(name, self._live[name]).clone() for name in network.layout.buffers()}
        if not request.train:
            network.set_mode(EVALUATION)
        with (
            disable_saved_tensors_hooks(_NO_CHECKPOINTS) if given and request.tracked else nullcontext(),
            autocast(self._precision, request.x.device),
        ):
            logits, features = network.forward(request.x, given | buffers)
            output = Output(widened(logits), widened(features))
        if not request.train:
            network.set_mode(self._fit.mode)
        network.load({name: buffer for name, buffer in buffers.items() if name not in given})
        return output

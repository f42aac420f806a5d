"""The loop engine: one client at a time, on the module itself. It runs any `nn.Module`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rayfl.core.randomness import seed_torch
from rayfl.engine.contract import Engine, Fit, Fitted, Work
from rayfl.engine.optimizer import Optimizer, gradients_of
from rayfl.engine.step import Gradient, Request, RequestingStep
from rayfl.models.network import EVALUATION


class LoopEngine(Engine):
    def run(self, cohort: Sequence[Work]) -> None:
        for work in cohort:
            work(self.fit)

    @torch.enable_grad()
    def fit(self, fit: Fit) -> Fitted:
        network = self.network
        network.load(fit.weights)
        network.set_trained(fit.trained)
        network.set_mode(fit.mode)
        seed_torch(fit.seed)
        live = network.tensors()
        trained = {name: live[name] for name in fit.trained}
        optimizer = Optimizer(fit.training, fit.correction)

        loss_sum = torch.zeros((), device=self.device)
        for batch in fit.batches:
            loss = self._loss(fit, *self.federation.samples(*batch, self.device))
            optimizer.step(trained, gradients_of(loss, trained), fit.mask)
            loss_sum.add_(loss.detach(), alpha=len(batch.rows))
        return Fitted(network.read([*fit.trained, *network.layout.buffers()]), loss_sum.item())

    def _loss(self, fit: Fit, x: Tensor, y: Tensor) -> Tensor:
        network = self.network
        if fit.loss is None:
            return network.task.losses(network.module(x), y).mean()

        def weights() -> dict[str, Tensor]:
            return {name: tensor for name, tensor in network.tensors().items() if name in fit.weights}

        return fit.loss(RequestingStep(x, y, network, weights, partial(self._answer, fit)))

    def _answer(self, fit: Fit, request: Request) -> Any:
        if isinstance(request, Gradient):
            return list(torch.autograd.grad(*request, retain_graph=True, materialize_grads=True))
        network = self.network
        # A forward pass writes to running statistics, and stand-ins must not change.
        buffers = {
            name: request.weights[name].clone()
            for name in network.layout.buffers()
            if name in request.weights
        }
        if request.train:
            return network.forward(request.x, request.weights | buffers)
        network.set_mode(EVALUATION)
        output = network.forward(request.x, request.weights | buffers)
        network.set_mode(fit.mode)
        return output

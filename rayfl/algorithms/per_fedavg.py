"""Per-FedAvg: Fallah et al., "Personalized Federated Learning with Theoretical Guarantees: A Model-Agnostic
Meta-Learning Approach", NeurIPS 2020.

The global model is trained to be good after a client's step of size α = `train.lr`. On independent batches,

    g = ∇ℓ(w − α∇ℓ(w; B₁); B₂),      w ← w − βg,      β = meta_rate·α.

With `hessian`, g gives way to g − α·(∇ℓ(w + δg; B₃) − ∇ℓ(w − δg; B₃)) / 2δ. Those two passes run in
evaluation mode, or dropout's noise would swamp their difference. An epoch takes every sample once as B₂,
which alone updates the running statistics. A client is scored after `adapt_epochs` at the rate α, where the
paper takes one step. The step of w is taken by the optimizer of `train`; the formula is plain SGD's.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.tensors import as_vector, from_vector


class PerFedAvg(FedAvg):
    """A global model that is meta-learned, for each client to adapt."""

    paper = "Fallah et al., 2020"
    has_shared_model = True
    search_space = {"meta_rate": {"loguniform": [0.1, 10]}}
    weighting: Literal["samples", "uniform"] = "uniform"
    meta_rate: PositiveFloat = 0.1
    hessian: bool = False
    delta: PositiveFloat = 1e-3
    adapt_epochs: NonNegativeInt = 1

    def train(self, client: Client) -> None:
        start, alpha = client.weights, client.training.lr
        like = {name: start[name] for name in client.layout.parameters()}
        first, third = _batches(client, "inner"), _batches(client, "hessian") if self.hessian else iter(())

        def loss(step: Step) -> Tensor:
            live = step.weights
            statistics = {name: live[name] for name in client.layout.buffers()}

            def gradient(at: Tensor, x: Tensor, y: Tensor, train: bool = True) -> Tensor:
                at = at.detach().requires_grad_()
                logits = step.forward(x, weights=from_vector(at, like) | statistics, train=train).logits
                return step.gradient(step.task_loss(logits, y), [at])[0]

            w = as_vector({name: live[name] for name in like})
            adapted = w - alpha * gradient(w, *next(first))
            value = step.task_loss(step.forward(weights=from_vector(adapted, like)).logits)
            if not self.hessian:
                return value
            nudge = self.delta * step.gradient(value, [adapted])[0]
            batch = next(third)
            change = gradient(w + nudge, *batch, train=False) - gradient(w - nudge, *batch, train=False)
            return value - alpha / (2 * self.delta) * (w - w.detach()) @ change  # zero, with that gradient

        client.fit(loss=loss, lr=self.meta_rate * alpha)

    def localize(self, client: Client) -> None:
        client.fit(epochs=self.adapt_epochs, stream="adapt")


def _batches(client: Client, stream: str) -> Iterator[tuple[Tensor, Tensor]]:
    """As many as the fit takes. Each epoch begins here, since a GPU waits for the order of its samples."""
    epochs = [client.batches(stream) for _ in range(client.training.epochs)]
    return chain.from_iterable([chain([next(epoch)], epoch) for epoch in epochs])

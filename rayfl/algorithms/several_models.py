"""The base of the algorithms with several global models.

The first is the run's global model, and the server broadcasts the others. They all start with the same body,
so that a pretrained one is not lost. Each has the entries of the head's tensors in another random order.
"""

import torch
from pydantic import Field, PrivateAttr

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Algorithm
from rayfl.core.model import Model
from rayfl.core.server import Server
from rayfl.core.tensors import Tensors, flatten, unflatten


class SeveralModels(Algorithm):
    models: int = Field(3, ge=1, le=100)
    _seed: int = PrivateAttr()

    def prepare(self, model: Model) -> None:
        weights = model.weights
        if self.models > 1 and not any(weights[n].std(correction=0) for n in model.layout.parameters("head")):
            raise InputError(
                f"{self.title}'s models differ by their heads, so the head must train and start at random"
            )
        self._seed = int(torch.randint(2**62, ()))

    def start(self, server: Server) -> None:
        random, head = torch.Generator().manual_seed(self._seed), server.layout.parameters("head")

        def first(name: str, tensor: torch.Tensor) -> torch.Tensor:
            order = torch.randperm(tensor.numel(), generator=random) if name in head else slice(None)
            return tensor.flatten()[order].reshape(tensor.shape).clone()

        for number in range(1, self.models):
            own = {name: first(name, tensor) for name, tensor in server.weights.items()}
            server.broadcast[f"model {number}"] = own

    def received_models(self, client: Client) -> list[Tensors]:
        """Call it before the client's weights change."""
        return [client.weights, *(client.received[f"model {number}"] for number in range(1, self.models))]

    def send_models(self, client: Client, trained: dict[int, Tensors]) -> None:
        client.send_no_weights()
        client.send_mean(
            "models", flatten({f"model {n}": own for n, own in trained.items()}), self.weight(client)
        )

    def update(self, server: Server) -> None:
        means = unflatten(server.received["models"])
        server.weights = means.pop("model 0", server.weights)
        server.broadcast |= means

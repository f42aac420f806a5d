"""What language and vision models share: a frozen backbone, its adapters, and how those are mixed."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from rayfl.core.tensors import Tensors, digest
from rayfl.models.foundation.layers import Mix, Mixed

Representation = Literal["token", "mean"]
Embeddings = dict[str, Tensor]  # by representation
_KEPT_BATCHES = 128


class Adapted(nn.Module, ABC):
    """The backbone always runs in evaluation mode: only the adapters have dropout."""

    share: Tensor  # α in training, which a model has once it has local adapters

    def __init__(self, backbone: Any, mix: Mix) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.mix = mix
        self.weigher: Callable[[Adapted, Tensor], float | Tensor] | None = None  # α at test time
        self._embedded: dict[bytes, Embeddings] = {}

    @property
    @abstractmethod
    def representation(self) -> Representation:
        """How this kind of model embeds an input by default."""

    @abstractmethod
    def hidden(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The last layer's states for the inputs, which positions are real, and each row's main token."""

    @abstractmethod
    def identities(self, x: Tensor) -> list[bytes]:
        """Bytes that identify each input, whatever its batch, padding or label."""

    def mixed_layers(self) -> dict[str, Mixed]:
        return {name: layer for name, layer in self.named_modules() if isinstance(layer, Mixed)}

    def add_local(self) -> list[nn.Module]:
        """Give every mixed layer its local branch."""
        self.register_buffer("share", torch.zeros(()))
        return [layer.add_local() for layer in self.mixed_layers().values()]

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        self.training = self.mix.is_training = mode
        return self

    def shares(self, x: Tensor) -> float | Tensor:
        """α for these inputs."""
        if self.weigher is not None and not self.training:
            return self.weigher(self, x)
        return float(getattr(self, "share", 0))

    def embed(self, x: Tensor) -> Embeddings:
        """The inputs' embeddings, on the CPU. They use the shared adapter alone, which has seen every task.

        So they are the same for every client, and recent ones are cached. The cache's key is a whole batch,
        since the rounding of one row depends on the other rows.
        """
        shared: Tensors = {name: p for name, p in self.named_parameters() if ".shared." in name}
        key = hashlib.sha256(digest(shared) + pickle.dumps(self.identities(x))).digest()
        if key not in self._embedded:
            self._embedded[key] = self._embed(x)
            if len(self._embedded) > _KEPT_BATCHES:
                del self._embedded[next(iter(self._embedded))]
        return self._embedded[key]

    @torch.no_grad()
    def _embed(self, x: Tensor) -> Embeddings:
        self.mix.share = 0.0
        states, is_real, main = self.hidden(x)
        states = states.float()
        weights = is_real / is_real.sum(1, keepdim=True)
        token = states[torch.arange(len(x)), main]
        mean = (states * weights[..., None]).sum(1)
        return {"token": token.cpu(), "mean": mean.cpu()}

"""Trains the head on features that come from no client's samples, as CCVR and FedFA do."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rayfl.core.errors import InputError
from rayfl.core.model import Model, Submodule
from rayfl.core.tensors import Tensors


def head_of(model: Model, method: str) -> Submodule:
    model.require_classes(method)
    model.require_features()
    model.require_untied_head(method)
    if not model.layout.parameters("head"):
        raise InputError(f"{method} calibrates the head, but this model's is frozen. Use fedavg.")
    return model.part(model.head)


class HeadTraining:
    """A copy of the head's parameters, and an optimizer whose state lasts from one `fit` to the next."""

    def __init__(
        self, head: Submodule, start: Tensors, optimizer: Callable[[list[Tensor]], torch.optim.Optimizer]
    ) -> None:
        self._head = head
        self._own = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
        self._optimizer = optimizer(list(self._own.values()))

    def fit(self, weights: Tensors, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensors:
        """The head's parameters after a step on each batch of features and labels, from `weights`."""
        for name, own in self._own.items():
            own.detach().copy_(weights[name])
        with torch.enable_grad():
            for features, labels in batches:
                self._optimizer.zero_grad()
                cross_entropy(self._head(weights | self._own, features), labels).backward()
                self._optimizer.step()
        return {name: own.detach().clone() for name, own in self._own.items()}

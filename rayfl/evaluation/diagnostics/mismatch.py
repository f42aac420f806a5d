"""FedPFT's measures of how well a client's features fit its head. Both are fitted on its training data.

probe:     the accuracy of a new linear classifier, which starts at zero: the features' quality
match:     the accuracy with a linear map, which starts as the identity, between features and head
mismatch:  match less the model's own accuracy, which the paper calls origin and rayfl `local`
"""

from collections.abc import Callable

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from rayfl.core.errors import InputError
from rayfl.core.randomness import generator
from rayfl.core.training import Training
from rayfl.data.dataset import Array
from rayfl.engine.batching import epoch
from rayfl.engine.optimizer import Optimizer, gradients_of
from rayfl.evaluation.diagnostics.diagnostic import MetricDiagnostic, Subject
from rayfl.evaluation.records import ScoreColumns
from rayfl.models.network import Network
from rayfl.models.tasks import Classification


def _accuracy(logits: Tensor, y: Tensor) -> Array:
    if logits[0].numel() == 1:  # of the second class against the first
        logits = functional.pad(logits.reshape(-1, 1), (1, 0))
    return Classification().accuracy(logits, y).cpu().numpy().mean()


class Mismatch(MetricDiagnostic):
    """Probe and match accuracy, and how much the match gains."""

    metrics = ("probe", "match", "mismatch")
    needs = "classes"
    epochs: NonNegativeInt = 50
    lr: PositiveFloat = 0.01
    batch_size: PositiveInt = 100

    def check(self, network: Network) -> None:
        if len(shape := network.survey.shapes[network.head]) != 1:
            raise InputError(
                f"the diagnostic mismatch needs a head that takes a vector, not the shape {shape}"
            )

    def measure(self, subject: Subject) -> ScoreColumns:
        if not len(subject.rows("train")):
            return {}
        network = subject.network
        network.set_trained(())
        (logits, features), y = subject.outputs("train")
        width, head = features.shape[1], network.module.get_submodule(network.head)
        zeros = features.new_zeros(logits[0].numel(), width)
        classifiers = {
            "probe": self._fit(subject, features, y, zeros, lambda z: z),
            "match": self._fit(subject, features, y, torch.eye(width).to(features), head),
        }
        row = {}
        for split in subject.splits:
            (logits, features), y = subject.outputs(split)
            for name, classify in classifiers.items():
                row[f"{split}/{name}"] = _accuracy(classify(features), y)
            row[f"{split}/mismatch"] = row[f"{split}/match"] - _accuracy(logits, y)
        return row

    @torch.enable_grad()
    def _fit(
        self, subject: Subject, features: Tensor, y: Tensor, weight: Tensor, then: Callable[[Tensor], Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """A linear map, trained so that `then` of its output gives the labels."""
        linear = {
            "weight": weight.requires_grad_(),
            "bias": weight.new_zeros(len(weight), requires_grad=True),
        }

        def classify(rows: Tensor) -> Tensor:
            return then(functional.linear(rows, **linear))

        optimizer = Optimizer(Training(lr=self.lr, momentum=0.9), None, {})
        random = generator(subject.seed, "mismatch", subject.index)
        for _ in range(self.epochs):
            for batch in epoch(np.arange(len(y)), self.batch_size, 0, random):
                loss = subject.network.losses(classify(features[batch.rows]), y[batch.rows]).mean()
                optimizer.step(linear, gradients_of(loss, linear))
        return torch.no_grad()(classify)

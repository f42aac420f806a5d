"""Two measures of the features that enter the head, on each client's own data."""

import numpy as np
import torch
from torch import nn

from rayfl.core.errors import InputError
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic, MetricDiagnostic, Subject
from rayfl.evaluation.records import ScoreColumns
from rayfl.models.network import Network


class Distortion(Diagnostic):
    """How far personalization moves the features: mean ‖φ_G(x) − φᵢ(x)‖, also over mean ‖φ_G(x)‖."""

    metrics = ("distortion", "relative_distortion")
    needs = "features"

    def measure(self, subject: Subject) -> ScoreColumns:
        row = {}
        for split in subject.splits:
            before, after = (subject.outputs(split, weights)[0].features for weights in (subject.start, None))
            moved = (before - after).norm(dim=1).mean()
            row[f"{split}/distortion"] = np.array(moved.item())
            row[f"{split}/relative_distortion"] = np.array((moved / before.norm(dim=1).mean()).item())
        return row


class Cosine(MetricDiagnostic):
    """The mean cosine between a sample's features and its class's row of the head's weight."""

    metrics = ("cosine",)
    needs = "classes"

    def check(self, network: Network) -> None:
        if not isinstance(head := network.module.get_submodule(network.head), nn.Linear):
            raise InputError(
                f"the diagnostic cosine needs a Linear head, not {type(head).__name__}. Set model.head, or "
                "leave it out if the algorithm has made this head."
            )

    def measure(self, subject: Subject) -> ScoreColumns:
        row, weight = {}, subject.network.tensors()[f"{subject.network.head}.weight".lstrip(".")]
        if len(weight) == 1:  # one logit, which rises for the second class and falls for the first
            weight = torch.cat([-weight, weight])
        for split in subject.splits:
            (_, features), y = subject.outputs(split)
            row[f"{split}/cosine"] = np.array(torch.cosine_similarity(features, weight[y]).mean().item())
        return row

"""The attention that FedPFT's prompts draw, on each client's own data."""

import numpy as np
import torch

from rayfl.algorithms.fedpft import Transformation
from rayfl.core.errors import InputError
from rayfl.engine.passes import inputs_of
from rayfl.evaluation.diagnostics.diagnostic import MetricDiagnostic, Subject
from rayfl.evaluation.records import ScoreColumns
from rayfl.models.network import Network


class PromptAttention(MetricDiagnostic):
    """The share of a sample's attention that goes to the prompts, and how many prompts it is spread over."""

    metrics = ("prompt_attention", "prompts_used")

    def check(self, network: Network) -> None:
        _prompted_module(network)

    @torch.no_grad()
    def measure(self, subject: Subject) -> ScoreColumns:
        row, (name, module) = {}, _prompted_module(subject.network)
        for split in subject.splits:
            features, _ = inputs_of(subject.network, name, subject.samples, subject.rows(split))
            scores = module.scores(features)
            entropy = torch.special.entr(scores[:, :, 1:].softmax(2)).sum(2)
            row[f"{split}/prompt_attention"] = np.array(scores.softmax(2)[:, :, 1:].sum(2).mean().item())
            row[f"{split}/prompts_used"] = np.array(entropy.exp().mean().item())
        return row


def _prompted_module(network: Network) -> tuple[str, Transformation]:
    for name, module in network.module.named_modules():
        if isinstance(module, Transformation) and module.prompts is not None:
            return name, module
    raise InputError("the diagnostic attention needs prompts, which fedpft and fedpft_moco have")

"""Sparse fine-tuning, with the saliency of Lee et al., "SNIP", ICLR 2019.

Each client scores the entries of the layers' weight matrices and filters once, by |g·θ| at the federated
model, and freezes the `sparsity` share with the lowest scores across the whole network. Frozen entries
keep their value; they are not pruned. Biases and normalization layers always train. g is the gradient
over all the client's training data, in evaluation mode.
"""

import re
from fractions import Fraction
from typing import Literal

import torch
from pydantic import Field

from rayfl.core.client import Client
from rayfl.core.tensors import Tensors, as_vector, from_vector
from rayfl.personalize.ft import FineTune

_WEIGHT = re.compile(r"weight(_(ih|hh|hr)(_l\d+(_reverse)?)?)?$")  # with the names in recurrent layers


class SparseFineTune(FineTune):
    """Trains only the most salient weights."""

    paper = "Lee et al., 2019"
    search_space = {"sparsity": {"choice": [0.5, 0.9, 0.99]}}
    sparsity: float = Field(0.9, ge=0, le=1)
    saliency: Literal["snip", "gradient", "magnitude", "random"] = "snip"

    def personalize(self, client: Client) -> None:
        client.fit(mask=self._mask(client), update_statistics=self.update_statistics)

    def _mask(self, client: Client) -> Tensors | None:
        start = client.weights
        weights = {
            n: start[n] for n in client.layout.parameters() if _WEIGHT.search(n) and start[n].dim() > 1
        }
        frozen = int(Fraction(str(self.sparsity)) * sum(weight.numel() for weight in weights.values()))
        if not frozen:
            return None
        scores = as_vector(weights)
        if self.saliency == "random":
            scores = torch.rand(len(scores), generator=client.generator("saliency")).to(scores)
        elif self.saliency != "magnitude":
            gradient = as_vector(client.gradient(*weights))
            scores = gradient * scores if self.saliency == "snip" else gradient
        trains = torch.ones_like(scores, dtype=torch.bool)
        trains[scores.abs().argsort(stable=True)[:frozen]] = False
        return from_vector(trains, weights)

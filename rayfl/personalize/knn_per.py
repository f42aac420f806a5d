"""kNN-Per: Marfoq et al., "Personalized Federated Learning through Local Memorization", ICML 2022.

A client stores the features and labels of its training samples. A sample's nearest `neighbours` vote with the
weights exp(−‖f − f_j‖² / d), for d features. The prediction is share·votes + (1 − share)·softmax(logits).

The paper chooses the share for each client on validation data. Here all clients have one, for a sweep to
choose. An export of this model holds the client's features and labels.
"""

from contextlib import AbstractContextManager

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import one_hot

from rayfl.core.client import Client
from rayfl.core.model import Model
from rayfl.models.prediction_rules import add_room_for_rule, using_rule
from rayfl.personalize.untrained import TrainsNothing


class Votes(nn.Module):
    def __init__(self, features: Tensor, labels: Tensor, neighbours: int, share: float) -> None:
        super().__init__()
        self.features, self.labels = nn.Buffer(features), nn.Buffer(labels)
        self.neighbours, self.share = min(neighbours, len(features)), share

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        # The square of the sample's own length is the same for all its neighbours, and cancels.
        nearness = (2 * features @ self.features.T - self.features.square().sum(1)) / features.shape[1]
        values, nearest = nearness.topk(self.neighbours)
        votes = (values.softmax(1).unsqueeze(2) * self.labels[nearest]).sum(1)
        chances = self.share * votes + (1 - self.share) * logits.softmax(1)
        return chances.clamp(min=torch.finfo(torch.float32).tiny).log()


class KnnPer(TrainsNothing):
    """Mixes the model's prediction with the labels of the client's nearest samples."""

    paper = "Marfoq et al., 2022"
    search_space = {"share": {"uniform": [0, 1]}}
    neighbours: PositiveInt = 7
    share: float = Field(0.5, ge=0, le=1)

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        model.require_features()
        add_room_for_rule(model)

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        if not client.samples:
            return super().deployed(client)
        (logits, features), y = client.outputs()
        labels = one_hot(y, logits.shape[1]).to(features)
        return using_rule(client.model, Votes(features.clone(), labels, self.neighbours, self.share))

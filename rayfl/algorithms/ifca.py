"""IFCA: Ghosh et al., "An Efficient Framework for Clustered Federated Learning", NeurIPS 2020.

The server sends all its models. A client trains the one with the lowest loss on its training data, and is
scored with the one that it would choose. Each model becomes the unweighted mean of those who trained it.

A model that no client chooses never trains. The logged `cluster` shows whether that has happened.
"""

import numpy as np

from rayfl.algorithms.several_models import SeveralModels
from rayfl.core.client import Client


class Ifca(SeveralModels):
    """Several global models, of which each client trains the one that fits it best."""

    paper = "Ghosh et al., 2020"
    search_space = {"models": {"choice": [2, 3, 4, 6]}}

    def train(self, client: Client) -> None:
        chosen = self._choose(client)
        client.fit()
        self.send_models(client, {chosen: client.weights})

    def weight(self, client: Client) -> float:
        return 1

    def localize(self, client: Client) -> None:
        self._choose(client)

    def _choose(self, client: Client) -> int:
        models, losses = self.received_models(client), []
        for weights in models:
            client.load(weights)
            losses.append(client.loss())
        client.log["cluster"] = chosen = int(np.argmin(losses))
        client.load(models[chosen])
        return chosen

"""Soup fine-tuning, after Wortsman et al., "Model soups", ICML 2022: the mean of several fine-tuned models.

All start from the federated model, and differ in the order of their batches, which is rayfl's choice.
Each trains for `epochs`, so a soup costs `models` times as much as FT.
"""

from pydantic import PositiveInt

from rayfl.core.client import Client
from rayfl.core.tensors import mean_of
from rayfl.personalize.ft import FineTune


class SoupFineTune(FineTune):
    """Averages several fine-tunings."""

    paper = "Wortsman et al., 2022"
    models: PositiveInt = 3

    def personalize(self, client: Client) -> None:
        start = client.weights
        tuned = []
        for number in range(self.models):
            client.load(start)
            stream = f"soup {number}" if number else "train"
            client.fit(stream=stream, update_statistics=self.update_statistics)
            tuned.append(client.weights)
        client.load(mean_of(tuned))

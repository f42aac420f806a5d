"""Proximal fine-tuning: FT with (μ/2)‖θ − θ_G‖² added to the loss, θ_G being the federated model."""

from pydantic import NonNegativeFloat

from rayfl.core.client import Client
from rayfl.core.penalties import proximal
from rayfl.personalize.ft import FineTune


class ProximalFineTune(FineTune):
    """Trains the whole model, with a pull towards where it began."""

    mu: NonNegativeFloat = 0.01
    search_space = {"mu": {"loguniform": [0.001, 1]}}

    def personalize(self, client: Client) -> None:
        client.fit(correction=proximal(client.weights, self.mu), update_statistics=self.update_statistics)

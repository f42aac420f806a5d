"""What the forms of FedDPA share: Yang et al., "Dual-Personalizing Adapter for Federated Foundation
Models", NeurIPS 2024.

The shared adapter G is FedIT's, bit for bit: it trains with the local adapter L absent. L never leaves
its client. At test time the two are mixed for each input; the personalizer `mix` changes how.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from rayfl.algorithms.fedit import FedIT
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer
from rayfl.core.model import Model
from rayfl.core.server import Server
from rayfl.models.foundation.weighting import Weighting, embed_training_data


class DualAdapter(FedIT):
    private = ("local_adapter",)
    has_shared_model = True

    @classmethod
    def _unknown_key(cls, key: str, given: Mapping[str, Any], known: set[str]) -> str:
        if key in Weighting.model_fields:
            return f"{key} changes no training, so it goes in personalize: {{name: mix, {key}: ...}}"
        return super()._unknown_key(key, given, known)

    def prepare(self, model: Model) -> None:
        module = self.adapted(model)
        model.group("local_adapter", *module.add_local(), module.share)

    def accept(self, personalizer: Personalizer) -> None:
        if not personalizer.has_hook("deployed"):
            raise InputError(
                f"{self.title} trains each client's own adapter, so only mix can follow it. "
                f"Run {personalizer.title} after fedit."
            )

    def train(self, client: Client) -> None:
        share = client.weights["share"]
        client.load({"share": torch.zeros(())})
        client.fit("body", "head")
        client.load({"share": share})

    def train_local(self, client: Client, share: float, epochs: int | None) -> None:
        client.load({"share": torch.tensor(share)})
        epochs = client.training.epochs if epochs is None else epochs
        client.fit("local_adapter", epochs=epochs, stream="local", train_mode=True)

    def conclude(self, client: Client) -> None:
        means = {kind: rows.mean(0) for kind, rows in embed_training_data(client).items()}
        client.send_mean("centre", means)

    def conclude_server(self, server: Server) -> None:
        server.broadcast["centre"] = server.received["centre"]

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        return Weighting().applied(client)

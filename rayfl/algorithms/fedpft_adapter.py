"""A control for FedPFT: its two phases, with a private additive adapter in place of τ and the prompts.

The adapter is f ↦ f + U·GELU(D·f), of width `prompts` / 2, so it has as many numbers as that many prompts.
"""

from pydantic import Field, PositiveInt

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.model import Model
from rayfl.models.adapters import Bottleneck


class FedPFTAdapter(FedAvg):
    """A private adapter between the shared body and head."""

    private = ("private_adapter",)
    prompts: int = Field(10, ge=2, multiple_of=2)
    align_epochs: PositiveInt = 4

    def prepare(self, model: Model) -> None:
        adapter = Bottleneck(model.features, self.prompts // 2, bias=False)
        model.before_head(adapter)
        model.group("private_adapter", adapter)

    def train(self, client: Client) -> None:
        client.fit("private_adapter", epochs=self.align_epochs, stream="align")
        client.fit("body", "head")

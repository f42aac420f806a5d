"""LP-FT: Chen et al., "A Closer Look at Personalized Fine-Tuning in Heterogeneous Federated Learning", 2025.

Linear probing first, so that the head fits the client before any gradient reaches the body; then
fine-tuning of everything, with a fresh optimizer. The split of the epochs is rayfl's choice: the
first `lp_epochs` of `epochs` probe, so the budget equals that of the other personalizers.
"""

from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt, model_validator

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer, Setup


class ProbeThenTune(Personalizer):
    """Trains the head, then the whole model."""

    paper = "Chen et al., 2025"
    lp_epochs: NonNegativeInt = 5
    lp_lr: NonNegativeFloat | None = None  # None: `lr`, so that one search covers both phases
    update_statistics: bool = True  # while fine-tuning

    @model_validator(mode="after")
    def _probing_fits_the_budget(self) -> Self:
        if self.lp_epochs > self.epochs:
            raise InputError(
                f"lp_epochs ({self.lp_epochs}) exceeds epochs ({self.epochs}), which counts both phases"
            )
        return self

    def check(self, setup: Setup) -> None:
        setup.require_head(self.title)

    def personalize(self, client: Client) -> None:
        client.fit("head", epochs=self.lp_epochs, lr=self.lr if self.lp_lr is None else self.lp_lr)
        client.fit(epochs=self.epochs - self.lp_epochs, update_statistics=self.update_statistics)

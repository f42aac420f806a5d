"""Another way to mix FedDPA's two adapters at test time (Yang et al., NeurIPS 2024). Nothing is trained."""

from contextlib import AbstractContextManager
from typing import Self

from pydantic import model_validator

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer, Setup
from rayfl.models.foundation.weighting import Weighting


class Remix(Personalizer, Weighting):
    """Scores FedDPA's adapters under another weighting."""

    paper = "Yang et al., 2024"
    trains = False
    search_space = {"scale": {"uniform": [0, 1]}}

    @model_validator(mode="after")
    def _takes_no_training_options(self) -> Self:
        for name, field in Personalizer.model_fields.items():
            if name not in ("name", "label") and getattr(self, name) != field.default:
                raise InputError(f"mix trains nothing, so {name} would do nothing")
        return self

    def check(self, setup: Setup) -> None:
        if "local_adapter" not in setup.layout.groups:
            raise InputError("mix needs two adapters to mix, so it follows feddpa_f, feddpa_t or fedlora")

    def personalize(self, client: Client) -> None:
        """The weights stay as they are."""

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        return self.applied(client)

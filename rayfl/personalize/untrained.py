"""The base of the personalizers that train nothing."""

from typing import Self

from pydantic import model_validator

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer


class TrainsNothing(Personalizer):
    trains = False

    @model_validator(mode="after")
    def _takes_no_training_options(self) -> Self:
        for name, field in Personalizer.model_fields.items():
            if name not in ("name", "label") and getattr(self, name) != field.default:
                raise InputError(f"{self.name} trains nothing, so {name} would do nothing")
        return self

    def personalize(self, client: Client) -> None:
        """The weights stay as they are."""

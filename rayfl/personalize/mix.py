"""Another way to mix FedDPA's two adapters at test time (Yang et al., NeurIPS 2024). Nothing is trained."""

from contextlib import AbstractContextManager

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup
from rayfl.models.foundation.weighting import Weighting
from rayfl.personalize.untrained import TrainsNothing


class Remix(TrainsNothing, Weighting):
    """Scores FedDPA's adapters under another weighting."""

    paper = "Yang et al., 2024"
    search_space = {"scale": {"uniform": [0, 1]}}

    def check(self, setup: Setup) -> None:
        if "local_adapter" not in setup.layout.groups:
            raise InputError("mix needs two adapters to mix, so it follows feddpa_f, feddpa_t or fedlora")

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        return self.applied(client)

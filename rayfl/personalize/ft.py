"""Fine-tuning (FT): each client trains every parameter of its copy of the federated model."""

from rayfl.core.client import Client
from rayfl.core.methods import Personalizer


class FineTune(Personalizer):
    """Trains the whole model."""

    update_statistics: bool = True

    def personalize(self, client: Client) -> None:
        client.fit(update_statistics=self.update_statistics)

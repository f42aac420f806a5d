"""FedLoRA, as the FedDPA paper compares with it (Yang et al., NeurIPS 2024).

After FedIT's rounds each client fine-tunes the adapter, and predicts with the result alone.
"""

from contextlib import AbstractContextManager

from rayfl.algorithms.feddpa_f import FedDPAF
from rayfl.core.client import Client
from rayfl.models.foundation.weighting import Weighting


class FedLoRA(FedDPAF):
    """The shared adapter, fine-tuned by each client."""

    paper = "Yang et al., 2024"

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        return Weighting(weight=1).applied(client)

"""FedIT: Zhang et al., "Towards Building the Federated GPT: Federated Instruction Tuning", ICASSP 2024.

Each participant trains the shared low-rank adapter of a frozen model. The server takes the unweighted
mean of the A's and, separately, of the B's, although mean(B)·mean(A) is not mean(B·A).
"""

from typing import Literal

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.errors import InputError
from rayfl.core.model import Model
from rayfl.models.foundation.adapted import Adapted


class FedIT(FedAvg):
    """FedAvg on a foundation model's adapter, with every client counted equally."""

    paper = "Zhang et al., 2024"
    weighting: Literal["samples", "uniform"] = "uniform"

    def prepare(self, model: Model) -> None:
        self.adapted(model)

    def adapted(self, model: Model) -> Adapted:
        if not isinstance(model.module, Adapted):
            raise InputError(
                f"{self.title} trains the adapters of a foundation model. Set model: hf, with a backbone "
                "and without train: whole."
            )
        return model.module

"""FedBN: Li et al., "Federated Learning on Non-IID Features via Local Batch Normalization", ICLR 2021.

Every BatchNorm layer (scale, shift and running statistics) stays on its client, and the rest follows
FedAvg. Layers are found by their type, whatever they are called.
"""

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup


class FedBN(FedAvg):
    """FedAvg with private BatchNorm layers."""

    paper = "Li et al., 2021"
    private = ("batchnorm",)

    def check(self, setup: Setup) -> None:
        if not setup.layout.select("batchnorm"):
            raise InputError(
                "fedbn keeps BatchNorm layers private, but the model has none, so it would equal fedavg. "
                "Use a model with BatchNorm, such as {name: cnn, norm: batch} or resnet8."
            )

"""Federated algorithms, one to a file."""

from rayfl.algorithms.centralized import Centralized
from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.fedbn import FedBN
from rayfl.algorithms.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from rayfl.algorithms.fedper import FedPer
from rayfl.algorithms.fedprox import FedProx
from rayfl.algorithms.fedrep import FedRep
from rayfl.algorithms.local import Local
from rayfl.algorithms.scaffold import Scaffold
from rayfl.core.methods import Algorithm
from rayfl.core.options import Table

ALGORITHMS = Table(
    "algorithm",
    Algorithm,
    {
        "fedavg": FedAvg,
        "fedprox": FedProx,
        "fedavgm": FedAvgM,
        "fedadagrad": FedAdagrad,
        "fedadam": FedAdam,
        "fedyogi": FedYogi,
        "scaffold": Scaffold,
        "fedper": FedPer,
        "fedrep": FedRep,
        "fedbn": FedBN,
        "local": Local,
        "centralized": Centralized,
    },
)

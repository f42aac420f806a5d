"""Federated algorithms, one to a file."""

from rayfl.algorithms.centralized import Centralized
from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.fedbn import FedBN
from rayfl.algorithms.feddpa_f import FedDPAF
from rayfl.algorithms.feddpa_t import FedDPAT
from rayfl.algorithms.fedit import FedIT
from rayfl.algorithms.fedlora import FedLoRA
from rayfl.algorithms.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from rayfl.algorithms.fedper import FedPer
from rayfl.algorithms.fedpews import FedPeWS
from rayfl.algorithms.fedpews_fixed import FedPeWSFixed
from rayfl.algorithms.fedpft import FedPFT
from rayfl.algorithms.fedpft_adapter import FedPFTAdapter
from rayfl.algorithms.fedpft_moco import FedPFTMoco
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
        "fedpft": FedPFT,
        "fedpft_moco": FedPFTMoco,
        "fedpft_adapter": FedPFTAdapter,
        "fedpews": FedPeWS,
        "fedpews_fixed": FedPeWSFixed,
        "fedit": FedIT,
        "fedlora": FedLoRA,
        "feddpa_f": FedDPAF,
        "feddpa_t": FedDPAT,
        "local": Local,
        "centralized": Centralized,
    },
)

"""Federated algorithms, one to a file."""

from rayfl.algorithms.apfl import Apfl
from rayfl.algorithms.ccvr import Ccvr
from rayfl.algorithms.centralized import Centralized
from rayfl.algorithms.ditto import Ditto
from rayfl.algorithms.fedala import FedALA
from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.fedbabu import FedBABU
from rayfl.algorithms.fedbn import FedBN
from rayfl.algorithms.feddecorr import FedDecorr
from rayfl.algorithms.feddpa_f import FedDPAF
from rayfl.algorithms.feddpa_t import FedDPAT
from rayfl.algorithms.feddr_plus import FedDrPlus
from rayfl.algorithms.feddyn import FedDyn
from rayfl.algorithms.fedem import FedEM
from rayfl.algorithms.fedetf import FedETF
from rayfl.algorithms.fedfa import FedFA
from rayfl.algorithms.fedfn import FedFN
from rayfl.algorithms.fediir import FedIIR
from rayfl.algorithms.fedit import FedIT
from rayfl.algorithms.fedlc import FedLC
from rayfl.algorithms.fedlora import FedLoRA
from rayfl.algorithms.fednova import FedNova
from rayfl.algorithms.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from rayfl.algorithms.fedpac import FedPAC
from rayfl.algorithms.fedper import FedPer
from rayfl.algorithms.fedpews import FedPeWS
from rayfl.algorithms.fedpews_fixed import FedPeWSFixed
from rayfl.algorithms.fedpft import FedPFT
from rayfl.algorithms.fedpft_adapter import FedPFTAdapter
from rayfl.algorithms.fedpft_moco import FedPFTMoco
from rayfl.algorithms.fedpm import FedPM
from rayfl.algorithms.fedproto import FedProto
from rayfl.algorithms.fedprox import FedProx
from rayfl.algorithms.fedrc import FedRC
from rayfl.algorithms.fedrep import FedRep
from rayfl.algorithms.fedrod import FedRoD
from rayfl.algorithms.fedselect import FedSelect
from rayfl.algorithms.feduv import FedUV
from rayfl.algorithms.gpfl import Gpfl
from rayfl.algorithms.ifca import Ifca
from rayfl.algorithms.lg_fedavg import LGFedAvg
from rayfl.algorithms.local import Local
from rayfl.algorithms.moon import Moon
from rayfl.algorithms.per_fedavg import PerFedAvg
from rayfl.algorithms.pfedme import PFedMe
from rayfl.algorithms.pfedsd import PFedSD
from rayfl.algorithms.scaffold import Scaffold
from rayfl.algorithms.spherefed import SphereFed
from rayfl.core.methods import Algorithm
from rayfl.core.options import Registry

ALGORITHMS = Registry(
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
        "fednova": FedNova,
        "moon": Moon,
        "feddecorr": FedDecorr,
        "ccvr": Ccvr,
        "fedetf": FedETF,
        "fedfa": FedFA,
        "feddyn": FedDyn,
        "fedlc": FedLC,
        "fedfn": FedFN,
        "spherefed": SphereFed,
        "feddr_plus": FedDrPlus,
        "feduv": FedUV,
        "fediir": FedIIR,
        "fedpm": FedPM,
        "fedbabu": FedBABU,
        "per_fedavg": PerFedAvg,
        "fedper": FedPer,
        "fedrep": FedRep,
        "fedbn": FedBN,
        "fedrod": FedRoD,
        "fedpac": FedPAC,
        "gpfl": Gpfl,
        "fedselect": FedSelect,
        "ditto": Ditto,
        "pfedme": PFedMe,
        "fedala": FedALA,
        "pfedsd": PFedSD,
        "lg_fedavg": LGFedAvg,
        "apfl": Apfl,
        "fedproto": FedProto,
        "ifca": Ifca,
        "fedem": FedEM,
        "fedrc": FedRC,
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

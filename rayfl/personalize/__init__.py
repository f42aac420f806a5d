"""Personalizers, one to a file. Any of them can follow any algorithm."""

from rayfl.core.methods import Personalizer
from rayfl.core.options import Registry
from rayfl.personalize.adapt import Adapt
from rayfl.personalize.adapter import AdapterTune
from rayfl.personalize.etf_ft import FrameTune
from rayfl.personalize.fedthe import FedTHE
from rayfl.personalize.ft import FineTune
from rayfl.personalize.knn_per import KnnPer
from rayfl.personalize.lora import LoraTune
from rayfl.personalize.lp import LinearProbe
from rayfl.personalize.lp_ft import ProbeThenTune
from rayfl.personalize.lss_ft import LssFineTune
from rayfl.personalize.mix import Remix
from rayfl.personalize.prior import LabelPrior
from rayfl.personalize.proximal_ft import ProximalFineTune
from rayfl.personalize.soup_ft import SoupFineTune
from rayfl.personalize.sparse_ft import SparseFineTune

PERSONALIZERS = Registry(
    "personalizer",
    Personalizer,
    {
        "ft": FineTune,
        "lp": LinearProbe,
        "lp_ft": ProbeThenTune,
        "proximal_ft": ProximalFineTune,
        "sparse_ft": SparseFineTune,
        "soup_ft": SoupFineTune,
        "lss_ft": LssFineTune,
        "lora": LoraTune,
        "adapter": AdapterTune,
        "adapt": Adapt,
        "prior": LabelPrior,
        "knn_per": KnnPer,
        "fedthe": FedTHE,
        "etf_ft": FrameTune,
        "mix": Remix,
    },
)

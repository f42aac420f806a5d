"""Measurements that explain a score. They work on copies, after any method, and change nothing."""

from rayfl.core.options import Registry
from rayfl.evaluation.diagnostics.activations import Activations
from rayfl.evaluation.diagnostics.attention import PromptAttention
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic
from rayfl.evaluation.diagnostics.epochs import Epochs
from rayfl.evaluation.diagnostics.features import Cosine, Distortion
from rayfl.evaluation.diagnostics.gradient_divergence import GradientDivergence
from rayfl.evaluation.diagnostics.mismatch import Mismatch
from rayfl.evaluation.diagnostics.mixing import Mixing
from rayfl.evaluation.diagnostics.tsne import Tsne

DIAGNOSTICS = Registry(
    "diagnostic",
    Diagnostic,
    {
        "distortion": Distortion,
        "epochs": Epochs,
        "mismatch": Mismatch,
        "cosine": Cosine,
        "gradient_divergence": GradientDivergence,
        "tsne": Tsne,
        "activations": Activations,
        "attention": PromptAttention,
        "mixing": Mixing,
    },
    other=lambda name: None,
)

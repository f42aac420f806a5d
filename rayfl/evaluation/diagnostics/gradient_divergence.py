"""Gradient divergence: how far the participants disagree about the body, as each begins to train it.

With gᵢ a client's full-batch gradient and ḡ their mean, D = meanᵢ‖gᵢ − ḡ‖² = meanᵢ‖gᵢ‖² − ‖ḡ‖², so two
running means suffice. A smaller loss alone shrinks D, so D / meanᵢ‖gᵢ‖², in [0, 1], is given too.
"""

from rayfl.core.client import Client
from rayfl.core.tensors import Tensors, as_vector, in_float64
from rayfl.core.uploads import Totals, Upload
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic


class GradientDivergence(Diagnostic):
    """D and its relative form, in the rounds that are evaluated."""

    round_metrics = ("gradient_divergence", "relative_gradient_divergence")

    def observe_fit(self, client: Client, trained: tuple[str, ...]) -> dict[str, Upload]:
        if client.layout.groups["body"].isdisjoint(trained) or not (gradient := client.gradient("body")):
            return {}
        return {"gradient": gradient_upload(gradient)}

    def round_columns(self, totals: Totals) -> dict[str, float]:
        return gradient_divergence(totals)


def gradient_upload(gradient: Tensors) -> Upload:
    vector = in_float64(as_vector(gradient))
    return Upload("mean", {"vector": vector, "square": vector.square().sum()})


def gradient_divergence(totals: Totals) -> dict[str, float]:
    """Nothing if no client trained the body."""
    if not (means := totals.results({}).get("gradient")):
        return {}
    square = float(means["square"])
    spread = max(square - float(means["vector"].square().sum()), 0)
    return {"gradient_divergence": spread, "relative_gradient_divergence": spread / square if square else 0}

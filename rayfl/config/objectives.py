"""Whether a sweep maximizes or minimizes its objective, where the sweep file does not say."""

from typing import Literal

Mode = Literal["max", "min"]

_MINIMIZED_IN_RELEASE_1 = ("loss", "c_std", "cross_std", "rmse", "mae")
_MINIMIZED = (*_MINIMIZED_IN_RELEASE_1, "distortion", "relative_distortion", "mismatch", "other_weight")
# The last words in the names of the user's own metrics that fall as a model improves.
_ERRORS = ("loss", "error", "mse", "rmse", "mae", "mape", "nll", "perplexity", "brier", "ece")


def default_mode(metric: str) -> Mode:
    """`metric` is as in `val/loss`."""
    name = metric.removeprefix("val/").removeprefix("pooled_")
    words = name.casefold().split("_")
    is_error = words[-1] in _ERRORS and words[0] not in ("neg", "negative")
    return "min" if name in _MINIMIZED or is_error else "max"


def was_wrongly_maximized(metric: str) -> bool:
    """By the default of release 1."""
    return default_mode(metric) == "min" and metric.removeprefix("val/") not in _MINIMIZED_IN_RELEASE_1

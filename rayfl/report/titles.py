"""Words for the names of columns and keys, as a paper would write them."""

from rayfl.evaluation.metrics import METRICS, metric_title
from rayfl.report.number_formats import scale_of
from rayfl.report.table import COLUMNS, COSTS, capitalized

SPLIT_NAMES = {"val": "validation", "test": "test"}
_KEYS = {
    "train.lr": "Learning rate",
    "train.epochs": "Local epochs",
    "personalize.lr": "Personalization learning rate",
    "personalize.epochs": "Personalization epochs",
    "data.partition.alpha": "Dirichlet α",
    "data.max_samples": "Training samples for each client",
    "data.max_samples.train": "Training samples for each client",
    "data.partition.samples": "Samples for each client",
    "algorithm.server.lr": "Server learning rate",
    "privacy.epsilon": "Privacy budget ε",
    "privacy.clip": "Clipping norm",
    "attack.share": "Share of faulty clients",
}
_WORDS = {"lr": "learning rate", "lp": "LP", "mu": "μ", "alpha": "α", "beta": "β", "tau": "τ", "sigma": "σ"}


def heading_of(column: str) -> str:
    """Such as "Local" for `test/local`, and "Local (val)" for `val/local`."""
    if column.startswith("log/"):
        return column.removeprefix("log/")
    *groups, name = column.split("/")
    if groups == ["training"] and name in COSTS:
        return COSTS[name]
    heading = COLUMNS[name][0] if name in COLUMNS else capitalized(metric_title(name))
    rows, _, further = name.partition("_")
    if rows in ("pooled", "central") and further:
        heading = f"{capitalized(rows)} {metric_title(further)}"
    return heading + "".join(f" ({group})" for group in groups if group not in ("test", "training"))


def column_title(column: str, score_name: str) -> str:
    """Such as "Local test accuracy (%)", for an axis or a caption."""
    split, _, name = column.partition("/")
    unit = " (%)" if scale_of(column) == 100 else ""
    if split not in SPLIT_NAMES:
        return heading_of(column) + unit
    if name == "c_std":
        return f"C-Std of the {SPLIT_NAMES[split]} {score_name}{unit}"
    if unit and name in (*METRICS, "central"):
        return f"{heading_of(name)} {SPLIT_NAMES[split]} {score_name}{unit}"
    return f"{heading_of(name)} on {SPLIT_NAMES[split]} data{unit}"


def key_title(key: str) -> str:
    """Such as "Warmup rounds" for `algorithm.warmup_rounds`."""
    if key in _KEYS:
        return _KEYS[key]
    words = " ".join(_WORDS.get(word, word) for word in key.rpartition(".")[2].split("_"))
    return capitalized(words) if words[:1].isascii() else words

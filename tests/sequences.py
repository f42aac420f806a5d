"""A small LSTM on made-up sentences of unequal length, and the methods that can train it."""

import numpy as np
import pyarrow as pa

from rayfl.personalize import PERSONALIZERS
from tests.support import FOR_CLASSES, ON_ADAPTERS, SETTINGS

WORDS = ("ash", "birch", "cedar", "elm", "fir", "oak", "pine", "yew")


def sentences():
    """A sentence counts through the words, in steps that its class decides."""
    random, count = np.random.default_rng(0), 72
    labels, lengths = np.arange(count) % 3, np.minimum(1 + random.geometric(0.35, count), 9)
    starts = random.integers(len(WORDS), size=count)
    texts = [
        " ".join(WORDS[(start + (1 + label) * place) % len(WORDS)] for place in range(length))
        for start, label, length in zip(starts, labels, lengths, strict=True)
    ]
    return pa.table({"text": texts, "label": labels})


def unlabelled_sentences():
    return sentences().select(["text"])


def _overrides(task, source):
    partition = {"name": "size_skew", "clients": 4, "min_samples": 6}
    return {
        "data": {"source": f"{__name__}:{source.__name__}", "text": "text", "partition": partition},
        "task": task,
        "model": {"name": "lstm", "embedding": 4, "hidden": 8, "layers": 1},
        "clients_per_round": 3,
        "train": {"batch_size": 4, "lr": 0.3},
    }


# Overrides for `small`, by task.
SEQUENCES = {
    "classification": _overrides("classification", sentences),
    "next_token": _overrides("next_token", unlabelled_sentences),
}

# What a refusal says, by the name of an algorithm, a personalizer or a diagnostic.
_ALWAYS_REFUSED = {
    **dict.fromkeys(ON_ADAPTERS, "trains the adapters of a foundation model"),
    **dict.fromkeys(("fedpews", "fedpews_fixed", "activations"), r"\(Embedding\) has no mask rule"),
    "fedbn": "keeps BatchNorm layers private, but the model has none",
    "fedpft_moco": "needs images",
    "etf_ft": "trains the frame of fedetf",
    "attention": "needs prompts",
    "mix": "needs two adapters",
    "mixing": "looks at the adapters of a model: hf",
}
_REFUSED_FOR_NEXT_TOKEN = {
    **{
        name: f"{name} is a method for classification: it needs one class for each"
        for name in (*FOR_CLASSES, "prior", "knn_per", "fedthe")
    },
    **dict.fromkeys(
        ("moon", "feddecorr", "fedfn", "fediir", "fedpft", "fedpft_adapter"), "one prediction for each sample"
    ),
    **dict.fromkeys(("mismatch", "cosine", "tsne"), "needs classes, which next_token lacks"),
    "distortion": "needs features, which next_token lacks",
}


def refusals(task):
    return _ALWAYS_REFUSED | (_REFUSED_FOR_NEXT_TOKEN if task == "next_token" else {})


def running(registry, task):
    """All the other names, so that a new method is tested unless it is listed as refused."""
    return [name for name in registry.entries if name not in refusals(task)]


def algorithm_changes(algorithm):
    options = {
        key: value for key, value in SETTINGS.get(algorithm, {}).items() if not key.startswith("model")
    }
    return {"algorithm": algorithm} | options


def personalizer(name):
    if not PERSONALIZERS.entries[name].trains:
        return name
    return {"name": name, "epochs": 2} | ({"lp_epochs": 1} if name == "lp_ft" else {})

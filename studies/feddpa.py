"""Runs FedDPA and its baselines on one experiment, and prints the table of docs/feddpa.md.

    python studies/feddpa.py EXPERIMENT.yaml [KEY=VALUE ...] --out DIR

Five methods share one run, since FedIT's adapter and FedLoRA's are FedDPA-F's two. The same command resumes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

import rayfl

MIXES = [
    {"name": "mix", "label": "fedlora", "weight": 1},
    {"name": "mix", "label": "half", "weight": 0.5},
    {"name": "mix", "label": "centred", "centre": True},
]
RUNS = {
    "feddpa_f": {"algorithm": "feddpa_f", "personalize": MIXES},
    "local": {"algorithm": "local"},
    "feddpa_t": {"algorithm": "feddpa_t"},
    "centralized": {"algorithm": "centralized"},
    "untuned": {"algorithm": "fedit", "rounds": 0},
}
ROWS = {
    "Untuned": ("untuned", "fedit"),
    "Centralized": ("centralized", "centralized"),
    "Local": ("local", "local"),
    "FedIT": ("feddpa_f", "feddpa_f.shared"),
    "FedLoRA": ("feddpa_f", "fedlora"),
    "Fixed mix, 0.5": ("feddpa_f", "half"),
    "FedDPA-F": ("feddpa_f", "feddpa_f"),
    "FedDPA-F, centred": ("feddpa_f", "centred"),
    "FedDPA-T": ("feddpa_t", "feddpa_t"),
}


def cells(result: rayfl.Result, label: str) -> Iterator[str]:
    """A mean p of n scores in [0, 1] has a standard error of at most √(p(1 − p)/n)."""
    own, matrix = (
        [row for row in table.to_pylist() if (row["method"], row["split"]) == (label, "test")]
        for table in (result.clients, result.table("matrix"))
    )
    clients, scores = len(own), result.results[label]["test"]
    grid = np.resize(
        [row["score"] for row in matrix or own], (clients, clients)
    )  # a shared model has one row
    errors = np.sqrt(grid * (1 - grid) / [row["samples"] for row in own])
    for metric, counted in (("local", np.eye(clients)), ("overall", 1), ("global", 1 - np.eye(clients))):
        # Models meet the same items of a task, so their errors are added; those of tasks are independent.
        weights = np.broadcast_to(counted, grid.shape)
        error = np.linalg.norm((weights * errors).sum(0)) / weights.sum()
        yield f"{100 * scores[metric]:.1f} ± {100 * error:.1f}"
    if "own_weight" in scores:
        yield f"{scores['own_weight']:.3f} / {scores['other_weight']:.3f}"
        yield f"{scores['weight_auroc']:.2f}"
    else:
        yield from "--"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    given = {key: yaml.safe_load(text) for key, text in (item.split("=", 1) for item in arguments.overrides)}
    results = {
        name: rayfl.run(arguments.experiment, arguments.out / name, overrides=given | changes)
        for name, changes in RUNS.items()
    }
    print("| Method | Personalization | Test-time | Other tasks | Weight, own / other | Its AUROC |")
    print("|:--|--:|--:|--:|--:|--:|")
    for title, (name, label) in ROWS.items():
        print(f"| {title} | {' | '.join(cells(results[name], label))} |")


if __name__ == "__main__":
    main()

"""Prints the tables of docs/feddpa.md, from the folder of a study with one client for each task.

    python studies/feddpa_table.py FOLDER

A study's own table counts the unseen task among the other tasks. These tables keep the two apart.
"""

import sys

import numpy as np
import pandas as pd
from scipy import stats

import rayfl


def scores_of(run: rayfl.Result) -> dict[str, float]:
    """The means over the models of the clients that took part in the rounds, in %."""
    label = list(run.results)[-1].removesuffix(".new").removesuffix(".shared")
    selected = f"method == {label!r} and split == 'test'"
    clients = run.clients.to_pandas().query(selected).set_index("client")
    seen, unseen = clients.index[~clients["new"]], clients.index[clients["new"]]
    if len(cells := run.table("matrix")):
        matrix = cells.to_pandas().query(selected).pivot(index="client", columns="other", values="score")
    else:  # all clients have the same model
        matrix = pd.DataFrame([clients["score"]] * len(seen), index=seen)
    among_seen = 100 * matrix.loc[seen, seen].to_numpy()
    return {
        "Own task": among_seen.diagonal().mean(),
        "Other tasks": among_seen[~np.eye(len(seen), dtype=bool)].mean(),
        "Test-time": among_seen.mean(),
        "Unseen task": 100 * matrix.loc[seen, unseen].to_numpy().mean(),
    }


def difference(ours: pd.Series, theirs: pd.Series) -> str:
    """With its paired 95% interval over the seeds."""
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    return f"{(ours - theirs).mean():+.1f} [{low:+.1f}, {high:+.1f}]"


def print_table(rows: dict[str, dict[str, str]]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"| Method | {' | '.join(columns)} |\n|:--|{'--:|' * len(columns)}")
    for method, cells in rows.items():
        print(f"| {method} | {' | '.join(cells.values())} |")
    print()


def main() -> None:
    study = rayfl.load_sweep(sys.argv[1])
    by_method = {
        method: pd.DataFrame(scores_of(study.run(method, seed=seed)) for seed in study.config["seeds"])
        for method in study.config["methods"]
    }
    print_table(
        {
            method: {name: f"{column.mean():.1f} ± {column.std():.1f}" for name, column in frame.items()}
            for method, frame in by_method.items()
        }
    )
    baseline = by_method.pop(study.config["baseline"] or next(iter(by_method)))
    print_table(
        {
            method: {name: difference(column, baseline[name]) for name, column in frame.items()}
            for method, frame in by_method.items()
        }
    )


if __name__ == "__main__":
    main()

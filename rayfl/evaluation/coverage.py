"""Cautions about what a score covers, where that is not what its name suggests."""

from collections.abc import Iterator

import numpy as np

from rayfl.core.notices import Caution
from rayfl.data.dataset import Array
from rayfl.data.wording import short_list
from rayfl.evaluation.metrics import Scores, metric_title
from rayfl.simulation.job import Job

_SPLIT_NAMES = {"val": "validation", "test": "test"}
_TELLING_R2 = 0.5


def coverage_cautions(job: Job, label: str, scores: dict[str, Scores]) -> Iterator[Caution]:
    names, (first, *further) = job.scored_federation.names, job.network.task.metrics
    for split, found in scores.items():
        data, has_data = f"{_SPLIT_NAMES[split]} data", found.samples > 0
        if (untrained := has_data & ~found.has_model).any():
            yield Caution(
                f"{_some(names, untrained)} with {data} but no training data, and so no personal model. "
                "The personal methods' scores leave them out, except as other clients' data."
            )
        has_data &= found.has_model
        for name, values in {first: found.own, **{name: found.further[name] for name in further}}.items():
            if (lacking := has_data & np.isnan(values)).any():
                text = (
                    f"{metric_title(name)} covers {np.count_nonzero(has_data & ~lacking)} of "
                    f"{np.count_nonzero(has_data)} clients with {data}. It is undefined for "
                    f"{examples(names[lacking])}."
                )
                if name == "auroc":
                    text += " It needs two classes. If data.split.stratify is off, turning it on may help."
                yield Caution(text)
        if (broken := has_data & ~np.isfinite(found.loss)).any():
            yield Caution(f"{label}: {_some(names, broken)} whose loss on {data} is not finite.")


def unvisited_cautions(job: Job, visits: Array) -> Iterator[Caution]:
    """A client that was never sampled is scored with the initial values of its private weights."""
    federation, algorithm = job.scored_federation, job.algorithm
    unvisited = ((visits == 0) & ~job.is_new)[job.scored] & (federation.train.sizes() > 0)
    if job.private and job.rounds and unvisited.any() and not (algorithm.localizes or algorithm.concludes):
        yield Caution(
            f"{algorithm.title}: {_some(federation.names, unvisited)} that took part in no round. Their "
            "private weights are untrained, and they count in the scores."
        )


def regression_cautions(job: Job) -> Iterator[Caution]:
    """R² is against the variance of all the labels, so it also rewards telling the clients apart."""
    train = job.federation.train
    if "r2" not in job.network.task.metrics or job.federation.classes or job.federation.y.ndim > 1:
        return
    y = job.federation.y[train.numbers].astype(np.float64)
    owners = np.repeat(np.arange(job.federation.clients), train.sizes())
    counts = np.bincount(owners)
    within = np.square(y - (np.bincount(owners, y) / counts.clip(1))[owners]).sum()
    spare_rows = len(y) - np.count_nonzero(counts)
    if spare_rows and y.var() and (r2 := 1 - within / spare_rows / y.var()) > _TELLING_R2:
        yield Caution(
            f"R² is against the variance of all clients' labels. Predicting each client's own mean already "
            f"scores about {100 * r2:.0f}%. The metric client_r2 is against each client's own variance."
        )


def examples(names: Array) -> str:
    return short_list(names.tolist())


def _some(names: Array, chosen: Array) -> str:
    count = np.count_nonzero(chosen)
    return f"There {'is 1 client' if count == 1 else f'are {count:,} clients'} ({examples(names[chosen])})"

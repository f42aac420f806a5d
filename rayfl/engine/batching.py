"""The one routine that cuts a client's rows into batches, whatever the engine."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rayfl.core.randomness import generator, seed_of
from rayfl.data.dataset import Array

ClientKey = tuple[int, int, int]  # the run's seed, the round and the client


class Batch(NamedTuple):
    rows: Array
    uniform: Array | None  # for each row, the uniform random numbers that its augmentation uses


def epoch(rows: Array, batch_size: int, draws: int, random: np.random.Generator) -> list[Batch]:
    """Every row once, in random order. A last batch of one sample joins the one before, for BatchNorm."""
    order = random.permutation(rows)
    uniform = random.random((len(rows), draws), np.float32) if draws else None
    bounds = [*range(0, len(rows), batch_size), len(rows)]
    if batch_size > 1 and len(bounds) > 2 and bounds[-1] - bounds[-2] == 1:
        del bounds[-2]
    return [Batch(order[a:b], None if uniform is None else uniform[a:b]) for a, b in pairwise(bounds)]


def keyed_epoch(
    rows: Array, batch_size: int, draws: int, key: ClientKey, stream: str, number: int
) -> list[Batch]:
    """A client's epoch, after `number` others from that stream in the same round."""
    return epoch(rows, batch_size, draws, generator(*key, "batches", stream, number))


def model_seed(key: ClientKey, stream: str, first_epoch: int) -> int:
    """For the model's own randomness in the fit that begins with that epoch."""
    return seed_of(*key, "model", stream, first_epoch)


def in_order(rows: Array, batch_size: int) -> list[Batch]:
    return [Batch(rows[start : start + batch_size], None) for start in range(0, len(rows), batch_size)]


def padded(batches: list[Batch]) -> Batch:
    """Several clients' batches end to end, each lengthened to the longest by repeating its own rows."""
    width = max(len(batch.rows) for batch in batches)

    def join(arrays: list[Array]) -> Array:
        return np.concatenate([a if len(a) == width else a[np.arange(width) % len(a)] for a in arrays])

    uniforms = [batch.uniform for batch in batches if batch.uniform is not None]
    return Batch(join([batch.rows for batch in batches]), join(uniforms) if uniforms else None)

"""The one routine that cuts a client's rows into batches, whatever the engine."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from rayfl.core.randomness import generator, seed_of
from rayfl.core.transfers import uploaded
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation

ClientKey = tuple[int, int, int]  # the run's seed, the round and the client


class Batch(NamedTuple):
    rows: Array
    uniform: Array | None  # for each row, the uniform random numbers that its augmentation uses
    longest: int | None = None  # of its sequences, if the rows lie on a device, where that cannot be read


def batch_sizes(rows: int, batch_size: int) -> tuple[int, ...]:
    """Of an epoch. A last batch of one sample joins the one before, for BatchNorm."""
    whole, rest = divmod(rows, batch_size)
    if rest == 1 and whole:
        return (batch_size,) * (whole - 1) + (batch_size + 1,)
    return (batch_size,) * whole + ((rest,) if rest else ())


def epoch(rows: Array, batch_size: int, draws: int, random: np.random.Generator) -> list[Batch]:
    """Every row once, in random order."""
    order = random.permutation(rows)
    uniform = random.random((len(rows), draws), np.float32) if draws else None
    bounds = accumulate(batch_sizes(len(rows), batch_size), initial=0)
    return [Batch(order[a:b], None if uniform is None else uniform[a:b]) for a, b in pairwise(bounds)]


def keyed_epoch(
    rows: Array, batch_size: int, draws: int, key: ClientKey, stream: str, number: int
) -> list[Batch]:
    """A client's epoch, after `number` others from that stream in the same round."""
    return epoch(rows, batch_size, draws, _epoch_generator(key, stream, number))


def keyed_order(rows: Array, key: ClientKey, stream: str, epochs: int) -> Array:
    """The rows of a client's first epochs from that stream, end to end."""
    orders = [_epoch_generator(key, stream, number).permutation(rows) for number in range(epochs)]
    return orders[0] if epochs == 1 else np.concatenate(orders)


def _epoch_generator(key: ClientKey, stream: str, number: int) -> np.random.Generator:
    return generator(*key, "batches", stream, number)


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


def on_device(batches: Sequence[Batch], federation: Federation, device: torch.device) -> list[Batch]:
    """The same batches with tensors in place of their arrays, all from one upload."""
    columns = [column for column in zip(*batches, strict=True) if column[0] is not None]
    wholes = uploaded([torch.from_numpy(np.concatenate(column)) for column in columns], device)
    rows, *uniform = (whole.split([len(batch.rows) for batch in batches]) for whole in wholes)
    longest = [federation.longest(batch.rows) for batch in batches]
    return list(map(Batch, rows, uniform[0] if uniform else [None] * len(rows), longest))

"""Scores one model, the one that the network holds, on the held-out rows of some clients."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayfl.core.errors import RunError
from rayfl.core.randomness import generator
from rayfl.data.dataset import Array
from rayfl.data.federation import JACKKNIFE_BLOCKS, Federation
from rayfl.engine.engine import Engine
from rayfl.engine.passes import logits_of
from rayfl.evaluation.jackknife import without_each_block
from rayfl.evaluation.records import ScoreColumns, SplitScores
from rayfl.models.network import EVALUATION, Network
from rayfl.models.tasks.base import is_built_in


class HeldOutRows:
    """Some clients' rows of one split. The model runs on them once, however many metrics ask."""

    def __init__(
        self,
        network: Network,
        federation: Federation,
        split: str,
        clients: Array,
        device: torch.device,
        engine: Engine | None = None,
    ) -> None:
        """Without an `engine`, the module itself runs, with any hooks that it has been given."""
        self._engine = engine
        self._network = network
        self._federation = federation
        self._device = device
        self._sizes = federation.splits[split].sizes(clients)
        self._rows = [federation.splits[split].of(client) for client in clients]
        self._outputs: tuple[Tensor, Tensor] | None = None
        self._compared: tuple[Any, Any] | None = None
        self._all_are_sample_means = True  # of the metrics so far

    @torch.no_grad()
    def metric(self, name: str) -> Array:
        """One of the task's metrics, for each client. NaN for a client with no rows."""
        network = self._network
        if not self._sizes.any():
            return np.full(len(self._sizes), np.nan)
        compared = self._arguments()
        output, y = self.outputs() if name == "losses" else compared
        if name == "losses" and network.task.is_per_position:
            name = "condensed_losses"
        values, is_sample_mean = by_client(getattr(network.task, name), output, y, self._sizes)
        self._all_are_sample_means &= is_sample_mean
        return values

    def score(self) -> Array:
        return self.metric(self._network.task.metrics[0])

    def scores(self, with_replicates: bool = False) -> SplitScores:
        own, loss = self.score(), self.metric("losses")
        scores = SplitScores(own, loss, {name: self.metric(name) for name in self._network.task.metrics[1:]})
        if not self._all_are_sample_means and self._compared is self._outputs:
            output = self.outputs()[0]
            parts = output.to(torch.promote_types(output.dtype, torch.float32)).split(self._sizes.tolist())
            scores.outputs = {row: part.numpy().copy() for row, part in enumerate(parts) if len(part)}
        if with_replicates:
            scores.replicates = self.replicates()
        return scores

    @torch.no_grad()
    def replicates(self) -> ScoreColumns:
        """For each of the task's metrics, each client's value without each block of the jackknife."""
        task, blocks, found = self._network.task, self._federation.jackknife_block, {}
        if blocks is None:
            return {}
        for name in task.metrics:
            values = np.full((len(self._sizes), JACKKNIFE_BLOCKS), np.nan)
            for client, (rows, end) in enumerate(zip(self._rows, self._sizes.cumsum(), strict=True)):
                if len(rows):
                    output, y = (whole[end - len(rows) : end] for whole in self._arguments())
                    values[client] = without_each_block(getattr(task, name), output, y, blocks[rows])
            found[name] = values
        return found

    def _arguments(self) -> tuple[Any, Any]:
        if self._compared is None:
            self._network.set_mode(EVALUATION)
            self._compared = self._network.task.metric_arguments(self._network.module, self)
        return self._compared

    def outputs(self) -> tuple[Tensor, Tensor]:
        if self._outputs is None:
            rows = np.concatenate(self._rows)
            if self._engine:
                logits, y = self._engine.logits(rows)
            else:
                logits, y = logits_of(
                    self._network,
                    lambda batch: self._federation.samples(batch.rows, None, self._device),
                    rows,
                )
            self._outputs = logits.cpu(), y.cpu()
        return self._outputs

    def inputs_by_client(self) -> Iterator[Tensor]:
        for rows in filter(len, self._rows):
            yield self._federation.samples(rows, device=self._device)[0]

    def answers(self) -> list[str]:
        assert self._federation.answers is not None
        return self._federation.answers[np.concatenate(self._rows)].tolist()


def score_on_panel(
    network: Network,
    federation: Federation,
    client: int,
    panel: Array,
    device: torch.device,
    known: Mapping[str, Array],
    engine: Engine | None = None,
    with_replicates: bool = False,
) -> dict[str, SplitScores]:
    """By split, the one row of a client's scores. `known` may have its scores on the panel already."""
    splits = {}
    others = panel != client
    for split in federation.held_out:
        own = HeldOutRows(network, federation, split, np.array([client]), device, engine)
        scores = own.scores(with_replicates and split == "test")
        cross = np.full(len(panel), scores.own[0])
        if split in known:
            cross[others] = known[split][others]
        else:
            cross[others] = HeldOutRows(network, federation, split, panel[others], device, engine).score()
        scores.cross = cross[None]
        splits[split] = scores
    return splits


def choose_panel(clients: int, size: int, seed: int) -> Array:
    """The clients that every model is scored on besides its own: all, or a fixed sample of `size`."""
    return np.sort(generator(seed, "panel").choice(clients, min(size, clients), replace=False))


def by_client(metric: Any, output: Any, y: Any, sizes: Array) -> tuple[Array, bool]:
    """Each client's value, and whether the metric gives one for each sample."""
    values = torch.as_tensor(metric(output, y)).double().numpy()
    parts = [slice(end - size, end) for end, size in zip(sizes.cumsum(), sizes, strict=True)]
    if values.shape == (len(y),):
        if not is_built_in(metric):  # the user's may weigh a sample against the others
            own = [torch.as_tensor(metric(output[p], y[p])).flatten() for p in parts if p.stop > p.start]
            values = torch.cat(own).double().numpy()
        owner = np.repeat(np.arange(len(sizes)), sizes)
        return np.bincount(owner, values, len(sizes)) / np.where(sizes, sizes, np.nan), True
    if values.ndim:
        raise RunError(
            f"the task's {metric.__name__} must give one number, or one for each of the {len(y)} samples, "
            f"not the shape {values.shape}"
        )
    return np.array([float(metric(output[p], y[p])) if p.stop > p.start else np.nan for p in parts]), False

"""Scores one model on the held-out rows of some clients."""

from typing import Any, cast

import numpy as np
import torch

from rayfl.core.errors import RunError
from rayfl.core.randomness import generator
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.batching import in_order
from rayfl.evaluation.records import ScoreColumns
from rayfl.models.foundation.language import LanguageModel
from rayfl.models.network import EVALUATION, Network
from rayfl.models.tasks import Generation


@torch.no_grad()
def score_clients(
    network: Network,
    federation: Federation,
    split: str,
    clients: Array,
    device: torch.device,
    score_only: bool = False,
) -> ScoreColumns:
    """For the loaded weights, each client's score (`own`), `loss` and `metric/NAME`. NaN with no rows."""
    task, held = network.task, federation.splits[split]
    sizes, rows = held.sizes(clients), [held.of(client) for client in clients]
    columns = {"own": task.metrics[0]}
    columns |= {} if score_only else {"loss": "losses"} | {f"metric/{n}": n for n in task.metrics[1:]}
    if not sizes.any():
        return {column: np.full(len(clients), np.nan) for column in columns}

    network.set_mode(EVALUATION)
    if not isinstance(task, Generation):
        passed = _outputs(network, federation, np.concatenate(rows), device)
        return {column: by_client(getattr(task, name), *passed, sizes) for column, name in columns.items()}
    texts = _answers(network, task, federation, rows, device)
    passed = texts if score_only else _outputs(network, federation, np.concatenate(rows), device)
    return {
        column: by_client(getattr(task, name), *(passed if column == "loss" else texts), sizes)
        for column, name in columns.items()
    }


def score_on_panel(
    network: Network,
    federation: Federation,
    client: int,
    panel: Array,
    device: torch.device,
    known: ScoreColumns,
) -> ScoreColumns:
    """A client's row of scores, for the loaded weights: those of `score_clients`, and `cross`, by split.

    `known` may have its scores on the panel already, by split.
    """
    row: ScoreColumns = {}
    others = panel != client
    for split in federation.held_out:
        own = score_clients(network, federation, split, np.array([client]), device)
        cross = np.full(len(panel), own["own"][0])
        if split in known:
            cross[others] = known[split][others]
        else:
            cross[others] = score_clients(network, federation, split, panel[others], device, True)["own"]
        row |= {f"{split}/{name}": values[0] for name, values in own.items()} | {f"{split}/cross": cross}
    return row


def choose_panel(clients: int, size: int, seed: int) -> Array:
    """The clients that every model is scored on besides its own: all, or a fixed sample of `size`."""
    return np.sort(generator(seed, "panel").choice(clients, min(size, clients), replace=False))


def _outputs(network: Network, federation: Federation, rows: Array, device: torch.device) -> tuple[Any, Any]:
    parts = []
    for batch in in_order(rows, network.pass_size):
        x, y = federation.samples(*batch, device)
        parts.append((network.module(x), y))
    outputs, labels = zip(*parts, strict=True)
    return torch.cat(outputs).cpu(), torch.cat(labels).cpu()


def _answers(
    network: Network, task: Generation, federation: Federation, rows: list[Array], device: torch.device
) -> tuple[Any, Any]:
    """Generated and true ones. Each client is batched alone, so its score does not depend on the others'."""
    model, answers = cast(LanguageModel, network.module), []
    for own in filter(len, rows):
        answers += model.answer(federation.samples(own, device=device)[0], task.beams, task.max_new_tokens)
    assert federation.answers is not None
    return answers, federation.answers[np.concatenate(rows)].tolist()


def by_client(metric: Any, output: Any, y: Any, sizes: Array) -> Array:
    """A metric that gives a value for each sample is called just once."""
    values = torch.as_tensor(metric(output, y)).double().numpy()
    if values.shape == (len(y),):
        owner = np.repeat(np.arange(len(sizes)), sizes)
        return np.bincount(owner, values, len(sizes)) / np.where(sizes, sizes, np.nan)
    if values.ndim:
        raise RunError(
            f"the task's {metric.__name__} must give one number, or one for each of the {len(y)} samples, "
            f"not the shape {values.shape}"
        )
    parts = [slice(end - size, end) for end, size in zip(sizes.cumsum(), sizes, strict=True)]
    return np.array([float(metric(output[p], y[p])) if p.stop > p.start else np.nan for p in parts])

"""Scores one model on the held-out rows of some clients."""

import numpy as np
import torch

from rayfl.core.randomness import generator
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.evaluation.sheet import Sheet
from rayfl.models.network import EVALUATION, Network

_BATCH_SIZE = 256


@torch.no_grad()
def score_clients(
    network: Network, federation: Federation, split: str, clients: Array, device: torch.device
) -> tuple[Array, Array]:
    """The loaded weights' mean score and mean loss on each client; NaN for a client with no such rows."""
    sizes = federation.splits[split].sizes(clients)
    rows = np.concatenate([federation.splits[split].of(client) for client in clients])
    values = np.empty((2, len(rows)))
    network.set_mode(EVALUATION)
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        x, y = federation.samples(rows[batch], device=device)
        logits = network.module(x)
        values[0, batch] = network.task.scores(logits, y).cpu().numpy()
        values[1, batch] = network.task.losses(logits, y).cpu().numpy()
    owner = np.repeat(np.arange(len(clients)), sizes)
    scores, losses = (np.bincount(owner, v, len(clients)) / np.where(sizes, sizes, np.nan) for v in values)
    return scores, losses


def score_on_panel(
    network: Network, federation: Federation, client: int, panel: Array, device: torch.device
) -> Sheet:
    """A client's row of scores, for the loaded weights: `own`, `loss` and `cross` for each split."""
    row: Sheet = {}
    others = panel != client
    for split in federation.held_out:
        scores, losses = score_clients(network, federation, split, np.append(client, panel[others]), device)
        cross = np.full(len(panel), scores[0])
        cross[others] = scores[1:]
        row |= {f"{split}/own": scores[0], f"{split}/loss": losses[0], f"{split}/cross": cross}
    return row


def choose_panel(clients: int, size: int, seed: int) -> Array:
    """The clients that every model is scored on besides its own: all, or a fixed sample of `size`."""
    return np.sort(generator(seed, "panel").choice(clients, min(size, clients), replace=False))

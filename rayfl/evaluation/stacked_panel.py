"""Scores a cohort's models on the panel together.

All read the same samples, so their first convolutions are one convolution with all their filters, and the
layers after it run stacked, as in training.
"""

import math

import numpy as np
import torch

from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.batching import in_order
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.program import Program, stacked
from rayfl.evaluation.model_scores import by_client
from rayfl.models.network import Network

_ROWS_AT_ONCE = 4096  # whose outputs are held, for every model
_SMALLEST_BATCH = 32


@torch.no_grad()
def panel_scores(
    program: Program,
    network: Network,
    federation: Federation,
    models: list[Tensors],
    panel: Array,
    device: torch.device,
) -> list[dict[str, Array]]:
    """For each model, by split, its score on each client of the panel."""
    weights = stacked(network.tensors(), len(models))
    for name, first in models[0].items():
        own = [model[name] for model in models]
        is_shared = all(torch.equal(tensor, first) for tensor in own[1:])
        weights[name] = first.expand(len(own), *first.shape) if is_shared else torch.stack(own)
    batch_size = max(network.pass_size // len(models), _SMALLEST_BATCH)
    metric, scores = getattr(network.task, network.task.metrics[0]), {}

    for split in federation.held_out:
        held, scores[split] = federation.splits[split], np.full((len(models), len(panel)), np.nan)
        sizes = held.sizes(panel)
        places = np.flatnonzero(sizes)
        parts = min(math.ceil(sizes.sum() / _ROWS_AT_ONCE), len(places))
        if not parts:
            continue
        for some in np.array_split(places, parts):
            outputs, labels = [], []
            for batch in in_order(np.concatenate([held.of(client) for client in panel[some]]), batch_size):
                x, y = federation.samples(batch.rows, None, device)
                run = Pass(weights, [len(y)] * len(models), ())
                logits = program(run, x.expand(len(models), *x.shape)).logits
                if network.task.is_per_position:
                    condensed = [network.task.condense_output(own, y) for own in logits]
                    logits, y = torch.stack([own for own, _ in condensed]), condensed[0][1]
                outputs.append(logits)
                labels.append(y)
            y = torch.cat(labels).cpu()
            for row, output in zip(scores[split], torch.cat(outputs, 1).cpu(), strict=True):
                row[some] = by_client(metric, output, y, sizes[some])[0]
    return [{split: rows[model] for split, rows in scores.items()} for model in range(len(models))]

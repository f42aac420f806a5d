"""Metrics of many clients' rows together, for those that are no mean over samples, such as AUROC."""

from dataclasses import dataclass

import numpy as np
import torch

from rayfl.data.dataset import Array
from rayfl.data.federation import Rows
from rayfl.models.tasks import Task


@dataclass(frozen=True)
class OwnOutputs:
    """What each client's model gave for the client's own rows of one split."""

    task: Task
    outputs: dict[int, Array]  # by client
    rows: Rows
    y: Array  # of the whole federation

    def pooled(self, is_counted: Array, is_kept: Array | None = None) -> dict[str, float]:
        """By name, the task's metrics that give one number for all the rows of these clients.

        `is_kept` has an entry for each row of the split, and can leave some out.
        """
        clients = [client for client in sorted(self.outputs) if is_counted[client]]
        if not clients:
            return {}
        output = torch.from_numpy(np.concatenate([self.outputs[client] for client in clients]))
        y = torch.from_numpy(self.y[np.concatenate([self.rows.of(client) for client in clients])])
        if is_kept is not None:
            offsets = self.rows.offsets
            kept = torch.from_numpy(np.concatenate([is_kept[offsets[c] : offsets[c + 1]] for c in clients]))
            output, y = output[kept], y[kept]
        with torch.no_grad():
            found = {name: getattr(self.task, name)(output, y) for name in self.task.metrics}
        return {name: float(value) for name, value in found.items() if np.ndim(value) == 0}

"""Whether FedDPA's weighting tells a client's own inputs from the others'."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from rayfl.core.errors import InputError
from rayfl.data.dataset import Array
from rayfl.engine.batching import in_order
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic, Subject
from rayfl.evaluation.records import ScoreColumns
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.network import Network
from rayfl.models.tasks import area_under_roc


class Mixing(Diagnostic):
    """The local adapter's mean weight on the client's own data and on the panel's, and the AUROC between."""

    metrics = ("own_weight", "other_weight", "weight_auroc")

    def check(self, network: Network) -> None:
        if not isinstance(network.module, Adapted):
            raise InputError("the diagnostic mixing looks at the adapters of a model: hf")

    def measure(self, subject: Subject) -> ScoreColumns:
        if "local_adapter" not in subject.network.layout.groups:
            return {}
        row = {}
        for split in subject.splits:
            rows = subject.federation.splits[split]
            others = [rows.of(client) for client in subject.panel if client != subject.index]
            own = self._shares(subject, subject.rows(split))
            row[f"{split}/own_weight"] = np.array(own.mean().item())
            if sum(map(len, others)):
                theirs = self._shares(subject, np.concatenate(others))
                row[f"{split}/other_weight"] = np.array(theirs.mean().item())
                row[f"{split}/weight_auroc"] = np.array(area_under_roc(own, theirs))
        return row

    def _shares(self, subject: Subject, rows: Array) -> Tensor:
        model, parts = cast(Adapted, subject.network.module).eval(), []
        for x, _ in map(subject.samples, in_order(rows, subject.network.pass_size)):
            parts.append(torch.as_tensor(model.shares(x)).cpu().expand(len(x)))
        return torch.cat(parts)

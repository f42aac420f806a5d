"""A fast path for a loss that consults other models, as MOON's does with the global and the previous one.

A `PureLoss` changes no tensor in place. So a model that is among its `own` tensors gives each sample the same
output in every step, and all the fit's samples can pass through it in one call. No bit changes.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rayfl.core.client import Output
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.engine.contract import Fit

OutputsOn = Callable[[Tensors, Array], Output]  # of a model in evaluation mode, for these rows


class ConstantModels:
    def __init__(self, fit: Fit, outputs_on: OutputsOn) -> None:
        self._batches, self._outputs_on = fit.batches, outputs_on
        has_closure = fit.after_step or fit.correction  # which might change such a model
        own = fit.loss.own.values() if isinstance(fit.loss, PureLoss) and not has_closure else ()
        self._models = [
            dict(one) for one in own if isinstance(one, Mapping) and one.keys() == fit.weights.keys()
        ]
        self._outputs: dict[int, Output] = {}

    def output(self, weights: Tensors, step: int) -> Output | None:
        """On that step's batch. None unless `weights` are such a model."""
        for place, model in enumerate(self._models):
            if len(weights) == len(model) and all(weights.get(name) is one for name, one in model.items()):
                rows, positions = self._rows
                if place not in self._outputs:
                    self._outputs[place] = self._outputs_on(model, rows)
                return Output(*(values.index_select(0, positions[step]) for values in self._outputs[place]))
        return None

    @cached_property
    def _rows(self) -> tuple[Array, tuple[Tensor, ...]]:
        """Each row once, and where each batch's lie among them."""
        rows, positions = np.unique(np.concatenate([b.rows for b in self._batches]), return_inverse=True)
        return rows, torch.from_numpy(positions).split([len(batch.rows) for batch in self._batches])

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
    def __init__(self, fit: Fit, outputs_on: OutputsOn | None) -> None:
        """Without `outputs_on`, a sample's output may differ from step to step."""
        self._batches, self._outputs_on = fit.batches, outputs_on
        has_closure = fit.after_step or fit.correction  # which might change such a model
        self._own = fit.loss.own if isinstance(fit.loss, PureLoss) and outputs_on and not has_closure else {}
        self._models = {
            entry: dict(value)
            for entry, value in self._own.items()
            if isinstance(value, dict) and value.keys() == fit.weights.keys()
        }
        self._outputs: dict[str, Output] = {}

    def entries(self) -> tuple[str, ...]:
        """Those of `own` that still hold the model which they held at the start."""
        return tuple(entry for entry, model in self._models.items() if _is_same(self._own.get(entry), model))

    @staticmethod
    def entry_of(weights: Tensors, models: Mapping[str, Tensors]) -> str | None:
        return next((entry for entry, model in models.items() if _is_same(weights, model)), None)

    def known_output(self, weights: Tensors, step: int) -> Output | None:
        entry = self.entry_of(weights, self._models)
        return None if entry is None else self.output(entry, step)

    def output(self, entry: str, step: int) -> Output:
        """On that step's batch."""
        assert self._outputs_on
        rows, positions = self._rows
        if entry not in self._outputs:
            self._outputs[entry] = self._outputs_on(self._models[entry], rows)
        return Output(*(values.index_select(0, positions[step]) for values in self._outputs[entry]))

    @cached_property
    def _rows(self) -> tuple[Array, tuple[Tensor, ...]]:
        """Each row once, and where each batch's lie among them."""
        rows, positions = np.unique(np.concatenate([b.rows for b in self._batches]), return_inverse=True)
        return rows, torch.from_numpy(positions).split([len(batch.rows) for batch in self._batches])


def _is_same(weights: object, model: Tensors) -> bool:
    if not isinstance(weights, dict) or len(weights) != len(model):
        return False
    return all(weights.get(name) is tensor for name, tensor in model.items())

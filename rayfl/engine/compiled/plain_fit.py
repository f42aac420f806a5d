"""A fit in which no Python has to run between the steps, so that one call takes them all."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rayfl.core.penalties import GradientTerm
from rayfl.core.tensors import Tensors
from rayfl.engine.batching import Batch
from rayfl.engine.compiled.descent import Descent, Update
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.kernels import losses
from rayfl.engine.compiled.kernels.descent import Rule, Setting
from rayfl.engine.compiled.passes import Passes
from rayfl.engine.compiled.plans import Plan, as_weights
from rayfl.engine.compiled.program import ROWS, STEP, constants, slot
from rayfl.engine.compiled.slots import SCRATCH, Bound
from rayfl.engine.compiled.sources import Form, Source
from rayfl.engine.contract import Fit, Fitted
from rayfl.engine.optimizer import BETAS
from rayfl.models.tasks import Classification, Regression, Task

# A call ends after about this many multiplications, so that a heartbeat or an interrupt never waits long.
WORK_IN_A_CALL = 2 * 10**9
_KEPT_PLANS = 16
_RULES = {"sgd": Rule.SGD, "adam": Rule.ADAM, "adamw": Rule.ADAMW}


def has_compiled_loss(task: Task) -> bool:
    return type(task).losses is Classification.losses or type(task) is Regression


def is_plain(fit: Fit) -> bool:
    """Whether all that it adds to a step is data."""
    has_closure = (
        fit.loss or fit.after_step or not (fit.correction is None or type(fit.correction) is GradientTerm)
    )
    return not has_closure and all(mask.dtype == torch.bool for mask in (fit.mask or {}).values())


class PlainFits:
    def __init__(self, task: Task, tensors: Tensors) -> None:
        """Of the network's `tensors`, only the frozen ones are read."""
        self._task, self._frozen = task, as_weights(tensors)
        self._sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        self._plan = lru_cache(_KEPT_PLANS)(self._new_plan)
        self._reused: Bound = {}  # the moments and the scratch memory, which are still in cache from the last fit

    def run(self, stage: Stage, source: Source, fit: Fit) -> Fitted:
        update = _update_of(fit)
        plan = self._plan(stage, source.form, update, fit.training.flooding is not None)
        stepped = (
            fit.trained if update.has_term else [name for name in fit.trained if name in stage.parameters]
        )
        new = {name: torch.empty(fit.weights[name].shape, dtype=torch.float32) for name in stepped}
        statistics = {
            name: fit.weights[name].contiguous().clone() for name in stage.updated if name in fit.weights
        }
        written, loss_sum = new | statistics, np.zeros(1, np.float32)
        bound = self._frozen | as_weights(fit.weights | statistics) | _step_data(fit, update)
        bound |= {("new weight", name): tensor for name, tensor in new.items()} | {"loss_sum": loss_sum}
        for key in ((role, name) for role in update.moments for name in fit.trained):
            if key not in self._reused:
                self._reused[key] = torch.empty(self._sizes[key[1]], dtype=torch.float32)
        bound |= self._reused

        snapshots = []
        most_rows = min(source.most_rows, WORK_IN_A_CALL / (stage.work + 1))
        for first, stop in _calls(fit.batches, most_rows, fit.snapshots):
            batches = fit.batches[first:stop]
            bound |= source.bind(batches)
            if first:
                bound |= as_weights(new)
            if update.rule >= Rule.ADAM:
                bound["corrections"] = _adam_corrections(first, stop)
            plan.run(tuple(len(batch.rows) for batch in batches), bound, first)
            for name in written.keys() & stage.counters:
                written[name] += len(batches)
            if stop in fit.snapshots:
                snapshots.append({name: tensor.clone() for name, tensor in written.items()})
        self._reused[SCRATCH] = bound[SCRATCH]
        return Fitted(written, float(loss_sum[0]), snapshots)

    def _new_plan(self, stage: Stage, form: Form, update: Update, floods: bool) -> Plan:
        return Plan(self._sizes, partial(self._emit_step, stage, form, update, floods))

    def _emit_step(self, stage: Stage, form: Form, update: Update, floods: bool, passes: Passes) -> None:
        passes.gradients = descent = Descent(passes, update)
        first, last = stage.first, stage.last
        logits = passes.forward(stage.nodes, passes.read("x", first.shape, *form))[last]
        gradient = logits.alike()
        common = {
            "out": gradient,
            "logits": logits,
            "batch": logits.rows,
            "length": logits.length,
            "rows": ROWS,
            "step": STEP,
            "flooding": slot("settings", len(Setting)).at(Setting.FLOODING) if floods else None,
            "loss_sum": slot("loss_sum", 1),
        }
        if isinstance(self._task, Regression):
            scaling = constants(self._task.scaling["mean"], self._task.scaling["std"])
            passes.emit(losses.squared_error, labels=slot("labels"), constants=scaling, **common)
        else:
            passes.emit(losses.cross_entropy, labels=slot("labels", kind="int64"), **common)
        passes.backward(last, gradient)
        descent.finish()


def _update_of(fit: Fit) -> Update:
    training, term = fit.training, fit.correction
    assert term is None or isinstance(term, GradientTerm)
    return Update(
        trained=fit.trained,
        rule=Rule.MOMENTUM if training.momentum else _RULES[training.optimizer],
        decays=training.weight_decay > 0,
        clips=training.max_grad_norm is not None,
        has_term=term is not None,
        has_anchor=term is not None and term.anchor is not None,
        has_offset=term is not None and term.offset is not None,
        masked=frozenset(fit.mask or ()),
    )


def _step_data(fit: Fit, update: Update) -> Bound:
    """The numbers and tensors that the optimizer's instructions read."""
    training, term = fit.training, fit.correction
    pull = term.scale if isinstance(term, GradientTerm) else 0
    settings = (
        training.momentum,
        training.weight_decay,
        pull,
        training.max_grad_norm or 0,
        training.flooding or 0,
    )
    bound: Bound = {
        "settings": constants(*settings),
        "minus_lr": constants(*(-training.lr * fit.rates.get(name, 1) for name in fit.trained)),
        "seed": np.array([fit.seed], np.int64),
    }
    if isinstance(term, GradientTerm):
        for role, tensors in (("anchor", term.anchor), ("offset", term.offset)):
            if tensors is not None:
                bound |= {
                    (role, name): _filled(tensors, name, fit.weights, torch.float32) for name in fit.trained
                }
    for name in update.masked:
        bound["mask", name] = _filled(fit.mask or {}, name, fit.weights, torch.bool).view(torch.uint8)
    return bound


def _filled(tensors: Mapping[str, Tensor], name: str, weights: Tensors, dtype: torch.dtype) -> Tensor:
    """One entry for each of the weight's."""
    tensor, shape = torch.as_tensor(tensors[name], dtype=dtype), weights[name].shape
    return (tensor if tensor.shape == shape else tensor.expand(shape)).contiguous()


def _calls(batches: Sequence[Batch], most_rows: float, snapshots: range) -> Iterator[tuple[int, int]]:
    """The first step of each call, and the one after its last."""
    steps = max(int(min(most_rows / len(batches[0].rows), len(batches))), 1)
    return pairwise(sorted({*range(0, len(batches), steps), *snapshots, len(batches)}))


def _adam_corrections(first: int, stop: int) -> Tensor:
    rows = [(1 - BETAS[0] ** step, math.sqrt(1 - BETAS[1] ** step)) for step in range(first + 1, stop + 1)]
    return torch.tensor(rows, dtype=torch.float32)

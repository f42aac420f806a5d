"""A fit in which no Python has to run between the steps, so that one call takes them all."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rayfl.core.penalties import GradientTerm
from rayfl.engine.batching import Batch
from rayfl.engine.compiled.descent import Descent, Update, settings_of, spread_over
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.history import History, coefficients
from rayfl.engine.compiled.kernels import losses
from rayfl.engine.compiled.kernels.descent import Rule, Setting
from rayfl.engine.compiled.passes import Passes, Values
from rayfl.engine.compiled.plans import Plan, as_weights
from rayfl.engine.compiled.program import ROWS, STEP, constants, slot
from rayfl.engine.compiled.slots import SCRATCH, Bound, KernelCall
from rayfl.engine.compiled.sources import Form, SampleSource
from rayfl.engine.contract import Fit, Fitted
from rayfl.engine.optimizer import BETAS
from rayfl.models.network import Network
from rayfl.models.tasks import Regression, Task

# A call ends after about this many multiplications, so that a heartbeat or an interrupt never waits long.
WORK_IN_A_CALL = 2 * 10**9
_KEPT_PLANS = 16
_RULES = {"sgd": Rule.SGD, "adam": Rule.ADAM, "adamw": Rule.ADAMW}


def has_compiled_loss(task: Task) -> bool:
    return task.plain_loss is not None


def is_plain(fit: Fit) -> bool:
    """Whether all that it adds to a step is data."""
    has_closure = (
        fit.loss or fit.after_step or not (fit.correction is None or type(fit.correction) is GradientTerm)
    )
    return not has_closure and all(mask.dtype == torch.bool for mask in (fit.mask or {}).values())


@dataclass
class BoundFit:
    """A fit's plan, with the slots that depend neither on its batches nor on where its weights go."""

    fit: Fit
    plan: Plan
    update: Update
    history: History | None
    source: SampleSource
    most_rows: float  # in one call
    bound: Bound
    reused: Bound  # by every fit

    def calls(self, sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The batch sizes of each."""
        return [sizes] if self.history else _calls(sizes, self.most_rows, self.fit.snapshots)

    def schedule(self, sizes: tuple[int, ...], first: int) -> Bound:
        """The optimizer's numbers for a call that takes batches of these sizes, after `first` others."""
        bound: Bound = {}
        fit = self.fit
        if self.history:
            lr = fit.training.lr * fit.rates.get(self.history.layer.weight, 1)
            bound |= coefficients(sizes, lr, fit.training.momentum, _pull(fit))
        if self.update.rule >= Rule.ADAM:
            bound["corrections"] = _adam_corrections(first, first + len(sizes))
        return bound

    def call(self, sizes: tuple[int, ...], own: Bound, first: int) -> KernelCall:
        """`own` has the other slots. The call adds the samples' losses to its "loss_sum"."""
        bound = self.bound | self.reused | own
        call = self.plan.bind(sizes, bound, first)
        self.reused[SCRATCH] = bound[SCRATCH]
        return call


class PlainFits:
    def __init__(self, network: Network) -> None:
        self._task, self._buffers, tensors = network.task, network.layout.buffers(), network.tensors()
        self._frozen = as_weights({name: tensors[name] for name in tensors.keys() - network.layout.select()})
        self._sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        self._plan = lru_cache(_KEPT_PLANS)(self._new_plan)
        self._history = cache(History.of)
        self._memory = cache(lambda key, size: torch.empty(size, dtype=torch.float32).numpy())
        self._reused: Bound = {}
        self._predicts_classes = network.predicts_classes

    def run(self, stage: Stage, source: SampleSource, fit: Fit) -> Fitted:
        history = self.history_for(stage, fit, _sizes(fit.batches))
        bound_fit = self.bind(stage, source, fit, history)
        if not (history and fit.snapshots):
            return self._run(stage, bound_fit, fit.batches)
        # A history has no weight to copy on the way, and a snapshot must not change the result.
        stops = *fit.snapshots, len(fit.batches)
        *earlier, fitted = (self._run(stage, bound_fit, fit.batches[:stop]) for stop in stops)
        return fitted._replace(snapshots=[one.weights for one in earlier])

    def history_for(self, stage: Stage, fit: Fit, sizes: tuple[int, ...]) -> History | None:
        history = self._history(stage)
        return history if history and history.suits(fit, sizes) else None

    def bind(self, stage: Stage, source: SampleSource, fit: Fit, history: History | None) -> BoundFit:
        update = _update_of(fit, history)
        plan, kept = self._plan(stage, source.form, update, fit.training.flooding is not None, history)
        bound = self._frozen | as_weights(fit.weights) | _step_data(fit, update) | kept
        most_rows = min(source.most_rows, WORK_IN_A_CALL / (stage.work + 1))
        return BoundFit(fit, plan, update, history, source, most_rows, bound, self._reused)

    def _run(self, stage: Stage, bound_fit: BoundFit, batches: list[Batch]) -> Fitted:
        fit = bound_fit.fit
        stepped = [name for name in fit.trained if bound_fit.update.has_term or name in stage.parameters]
        new = {
            name: torch.empty_like(fit.weights[name], memory_format=torch.contiguous_format)
            for name in stepped
        }
        statistics = {name: fit.weights[name].contiguous().clone() for name in self._buffers}
        own = as_weights(statistics) | {("new weight", name): tensor for name, tensor in new.items()}
        own |= {"seed": np.array([fit.seed], np.int64), "loss_sum": np.zeros(2, np.float32)}

        written, snapshots, first = new | statistics, [], 0
        for sizes in bound_fit.calls(_sizes(batches)):
            stop = first + len(sizes)
            own |= bound_fit.source.bind(batches[first:stop]) | bound_fit.schedule(sizes, first)
            if first:
                own |= as_weights(new)
            bound_fit.call(sizes, own, first)()
            for name in stage.counters:
                statistics[name] += len(sizes)
            if stop in fit.snapshots:
                snapshots.append({name: tensor.clone() for name, tensor in written.items()})
            first = stop
        loss_sum, hits = own["loss_sum"].tolist()
        if not self._predicts_classes:
            return Fitted(written, loss_sum, snapshots)
        return Fitted(written, loss_sum, snapshots, hits=hits, predicted=sum(_sizes(batches)))

    def _new_plan(
        self, stage: Stage, form: Form, update: Update, floods: bool, history: History | None
    ) -> tuple[Plan, Bound]:
        """The plan, and the memory in which it keeps something from step to step."""
        sizes = {(role, name): self._sizes[name] for role in update.moments for name in update.trained}
        around = None
        if history:
            before = partial(history.emit_before, form, update.has_offset)
            around = before, partial(history.emit_after, update.has_offset)
        plan = Plan(self._sizes, partial(self._emit_step, stage, form, update, floods, history), around)
        kept = (*sizes.items(), *(history.sizes.items() if history else ()))
        return plan, {key: self._memory(key, size) for key, size in kept}

    def _emit_step(
        self, stage: Stage, form: Form, update: Update, floods: bool, history: History | None, passes: Passes
    ) -> None:
        passes.gradients = descent = Descent(passes, update)
        nodes = history.rest if history else stage.nodes
        x = history.emit_forward(passes) if history else passes.read("x", stage.first.shape, *form)
        found = passes.backward(
            stage.last, self._emit_loss(passes, passes.forward(nodes, x)[stage.last], floods)
        )
        if history:
            history.emit_backward(passes, found[nodes[0]])
        descent.finish()

    def _emit_loss(self, passes: Passes, logits: Values, floods: bool) -> Values:
        """It gives the gradient."""
        gradient = logits.alike()
        common = {
            "out": gradient,
            "logits": logits,
            "batch": logits.rows,
            "length": logits.length,
            "rows": ROWS,
            "step": STEP,
            "flooding": slot("settings", len(Setting)).at(Setting.FLOODING) if floods else None,
            "loss_sum": slot("loss_sum", 2),
        }
        if isinstance(self._task, Regression):
            scaling = constants(self._task.scaling["mean"], self._task.scaling["std"])
            passes.emit(losses.squared_error, labels=slot("labels"), constants=scaling, **common)
        else:
            passes.emit(losses.cross_entropy, labels=slot("labels", kind="int64"), **common)
        return gradient


def _sizes(batches: list[Batch]) -> tuple[int, ...]:
    return tuple(len(batch.rows) for batch in batches)


def _update_of(fit: Fit, history: History | None) -> Update:
    training, term = fit.training, fit.correction
    assert term is None or isinstance(term, GradientTerm)
    return Update(
        trained=tuple(name for name in fit.trained if name != history.layer.weight)
        if history
        else fit.trained,
        rule=Rule.MOMENTUM if training.momentum else _RULES[training.optimizer],
        decays=training.weight_decay > 0,
        clips=training.max_grad_norm is not None,
        has_term=term is not None,
        pulls=bool(_pull(fit)),
        has_anchor=term is not None and term.anchor is not None and bool(term.scale),
        has_offset=term is not None and term.offset is not None,
        masked=frozenset(fit.mask or ()),
    )


def _pull(fit: Fit) -> float:
    return float(fit.correction.scale) if isinstance(fit.correction, GradientTerm) else 0.0


def _step_data(fit: Fit, update: Update) -> Bound:
    """The numbers and tensors that the optimizer's instructions read."""
    bound, term = settings_of(fit.training, fit.rates, update.trained, _pull(fit)), fit.correction
    if isinstance(term, GradientTerm):
        for role, tensors in (
            ("anchor", term.anchor if update.has_anchor else None),
            ("offset", term.offset),
        ):
            if tensors is not None:
                for name in fit.trained:
                    tensor = torch.as_tensor(tensors[name], dtype=torch.float32)
                    bound[role, name] = spread_over(tensor, fit.weights[name])
    for name, mask in (fit.mask or {}).items():
        bound["mask", name] = spread_over(mask, fit.weights[name])
    return bound


def _calls(sizes: tuple[int, ...], most_rows: float, snapshots: range) -> list[tuple[int, ...]]:
    """The batch sizes of each call."""
    steps = max(int(min(most_rows / sizes[0], len(sizes))), 1)
    cuts = sorted({*range(0, len(sizes), steps), *snapshots, len(sizes)})
    return [sizes[first:stop] for first, stop in pairwise(cuts)]


def _adam_corrections(first: int, stop: int) -> Tensor:
    rows = [(1 - BETAS[0] ** step, math.sqrt(1 - BETAS[1] ** step)) for step in range(first + 1, stop + 1)]
    return torch.tensor(rows, dtype=torch.float32)

"""One plain fit for client after client. All that does not depend on the client is bound only once."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rayfl.core.penalties import GradientTerm
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.engine.compiled.formula_plans import FormulaPlans, tensor_slot
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.history import History
from rayfl.engine.compiled.plain_fit import BoundFit, PlainFits
from rayfl.engine.compiled.slots import Bound, KernelCall
from rayfl.engine.compiled.sources import Stored
from rayfl.engine.contract import Fit
from rayfl.engine.formulas import Arithmetic, ClientKind, Expression, WholeModel

_ONE_ROW = np.zeros(1, np.int64)
_NEW_WEIGHT = WholeModel("new weight")


class RepeatedFit:
    def __init__(self, fits: PlainFits, plans: FormulaPlans, stage: Stage, source: Stored, fit: Fit) -> None:
        """`fit` must write its trained tensors and nothing else. Its weights give only the shapes."""
        self._fits, self._plans, self._stage, self._fit = fits, plans, stage, fit
        self.source, self.names = source, fit.trained
        self._by_term: dict[object, BoundFit] = {}
        self._by_kind: dict[ClientKind, BoundFit] = {}
        self._calls: dict[tuple[ClientKind, int, int], list[KernelCall]] = {}
        self._stack: dict[tuple[int, WholeModel], Tensors] = defaultdict(self._empty)
        self._models: dict[WholeModel, Tensors] = defaultdict(self._empty)  # those that all clients use
        self._unread = cache(lambda size: np.empty(size, np.float32))

    def start_from(self, weights: Tensors, received: Mapping[str, Tensors]) -> None:
        """Before a round's calls are made. All that is received must be like the weights."""
        models = {WholeModel("weight"): weights} | {
            WholeModel("received", key): one for key, one in received.items()
        }
        for model, tensors in models.items():
            torch._foreach_copy_(list(self._models[model].values()), [tensors[name] for name in self.names])

    def weights_at(self, depth: int) -> Tensors:
        """The trained tensors, or the sum of several clients', in that place of the stack."""
        return self._stack[depth, _NEW_WEIGHT]

    def sum_at(self, depth: int, key: str) -> Tensors:
        return self._stack[depth, WholeModel("sum", key)]

    def takes_one_call(self, kind: ClientKind) -> bool:
        return len(self._bound_fit(kind).calls(kind.sizes)) == 1

    def calls(self, kind: ClientKind, own: dict[str, Array], depth: int, count: int) -> list[KernelCall]:
        """All of a client's work. `own` has its slots, with rows that `source` has checked.

        The unfinished sums of earlier clients' uploads make a stack of this `depth`. The client's uploads are
        added to the last `count` of them, one after the other, and end up in the place `depth - count`.
        """
        if (kind, depth, count) not in self._calls:
            # Calls that are kept must not keep a client's states.
            states = {key: self._unread(len(own[key])) for key in own.keys() & {"state", "new state"}}
            self._calls[kind, depth, count] = self._bind_calls(kind, depth, count, {**own, **states})
        return [call.rebound(own) for call in self._calls[kind, depth, count]]

    def _bind_calls(self, kind: ClientKind, depth: int, count: int, own: Bound) -> list[KernelCall]:
        fit, formulas = self._bound_fit(kind), kind.formulas
        results = {WholeModel("new state", key): one for key, one in formulas.state.items()}
        uploads = {WholeModel("sum", key): one for key, one in formulas.sums.items()}
        for model, total in (uploads | {_NEW_WEIGHT: _NEW_WEIGHT}).items():
            places = [model._replace(back=back) for back in range(count + 1)]
            own = own | _arrays({place: self._stack[depth - place.back, model] for place in places})
            for earlier in places[1:]:
                total = Arithmetic("+", total, earlier)
            if total != places[-1]:
                results[places[-1]] = total

        calls = [fit.call(kind.sizes, self.source.arrays | fit.schedule(kind.sizes, 0) | own, 0)]
        if formulas.offset is not None:
            calls.insert(0, self._evaluation({WholeModel("offset"): formulas.offset}, kind, own))
        return [*calls, self._evaluation(results, kind, own)] if results else calls

    def _evaluation(self, results: dict[WholeModel, Expression], kind: ClientKind, own: Bound) -> KernelCall:
        plan, chunks = self._plans.plan(results, kind.states)
        return plan.bind((1,), _arrays(self._models) | own | {"chunks": chunks, "rows": _ONE_ROW})

    def _empty(self) -> Tensors:
        weights = self._fit.weights
        return {name: torch.empty(weights[name].shape, dtype=torch.float32) for name in self._fit.trained}

    def _bound_fit(self, kind: ClientKind) -> BoundFit:
        if kind not in self._by_kind:
            formulas, fit = kind.formulas, replace(self._fit, weights=self._models[WholeModel("weight")])
            if formulas.has_term:
                anchor = fit.weights if formulas.pulls_to_start else None
                offset = None if formulas.offset is None else self._models[WholeModel("offset")]
                fit = replace(fit, correction=GradientTerm(formulas.pull, anchor, offset))
            history = self._fits.history_for(self._stage, fit, kind.sizes)
            key = formulas.pull, formulas.pulls_to_start, formulas.offset is None, history
            if key not in self._by_term:
                self._by_term[key] = self._bind(fit, history)
            self._by_kind[kind] = self._by_term[key]
        return self._by_kind[kind]

    def _bind(self, fit: Fit, history: History | None) -> BoundFit:
        found = self._fits.bind(self._stage, self.source, fit, history)
        # The addresses of arrays are remembered from call to call, and those of tensors are not.
        found.bound |= {key: one.numpy() for key, one in found.bound.items() if isinstance(one, Tensor)}
        return found


def _arrays(models: Mapping[WholeModel, Tensors]) -> Bound:
    return {tensor_slot(model, n): t.numpy() for model, tensors in models.items() for n, t in tensors.items()}

"""Finds out what a `train` that is marked as a `common_hook` does, by running it on formulas."""

from collections.abc import Iterable
from typing import Any, cast

from rayfl.core.client import Client
from rayfl.core.penalties import GradientTerm
from rayfl.core.tensors import Layout, Role
from rayfl.engine.client import RoundContext
from rayfl.engine.formulas import ClientFormulas, Expression, Formula, WholeModel
from rayfl.simulation.job import Job

_ALL = "all"  # the name of the one tensor that stands for each of the model's
_LAYOUT = Layout({_ALL: Role.PARAMETER}, {})

Formulas = dict[str, Formula]


class _FormulaClient:
    """It has only what such a `train` may use."""

    def __init__(
        self, job: Job, context: RoundContext, samples: int, steps: int, state: Iterable[str]
    ) -> None:
        self.samples, self.steps, self.training, self.layout = samples, 0, context.training, _LAYOUT
        self.mean_samples = len(job.federation.train.numbers) / job.federation.clients
        self.weights = _formulas(WholeModel("weight"))
        self.received = {key: _formulas(WholeModel("received", key)) for key in context.broadcast}
        self.state = {key: _formulas(WholeModel("state", key)) for key in state}
        self.pull, self.pulls_to_start = 0.0, False
        self.offset: Expression | None = None
        self.sums: dict[str, Expression] = {}
        self._steps = steps

    def fit(self, correction: GradientTerm | None = None) -> None:
        assert not self.steps
        term: Any = correction or GradientTerm()
        assert term.anchor is None or _expression(term.anchor) == WholeModel("weight")
        self.pull, self.pulls_to_start = float(term.scale), term.anchor is not None
        self.offset = None if term.offset is None else _expression(term.offset)
        self.weights, self.steps = _formulas(WholeModel("new weight")), self._steps

    def send_sum(self, key: str, tensors: Formulas) -> None:
        self.sums[key] = _expression(tensors)


def _formulas(model: WholeModel) -> Formulas:
    return {_ALL: Formula(model)}


def _expression(formulas: Formulas) -> Expression:
    return formulas[_ALL].expression


def formulas_of(
    job: Job, context: RoundContext, samples: int, steps: int, state: Iterable[str]
) -> tuple[ClientFormulas, float]:
    """Of a client whose state has these keys; and the client's weight in the mean."""
    client = _FormulaClient(job, context, samples, steps, state)
    job.algorithm.train(cast(Client, client))
    kept = {key: _expression(formulas) for key, formulas in client.state.items()}
    formulas = ClientFormulas(client.pull, client.pulls_to_start, client.offset, client.sums, kept)
    return formulas, float(job.algorithm.weight(cast(Client, client)))

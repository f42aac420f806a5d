"""Runs a cohort's clients in lockstep, and trains together those that ask for the same kind of fit."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

from rayfl.engine.cohort.lockstep import lockstep
from rayfl.engine.cohort.program import Program
from rayfl.engine.cohort.stack import StackedFit
from rayfl.engine.cohort.task_losses import loss_ignores_the_batch
from rayfl.engine.contract import ClientWork, Fit, Fitted, Samples
from rayfl.engine.engine import Engine
from rayfl.models.network import Mode, Network


class CohortEngine(Engine):
    @cached_property
    def program(self) -> Callable[[Network, Mode], Program]:
        return cache(partial(Program, precision=self.precision))

    @cached_property
    def _loss_ignores_the_batch(self) -> bool:
        return loss_ignores_the_batch(self.network, self.federation)

    def run(self, cohort: Sequence[ClientWork]) -> None:
        lockstep(cohort, self._serve)

    def train(self, network: Network, samples: Samples, fits: list[Fit]) -> list[Fitted]:
        fit = StackedFit(network, partial(self.program, network), fits, self._loss_ignores_the_batch)
        return fit.run(samples, self.planned)

    def _serve(self, fits: dict[int, Fit]) -> dict[int, Fitted]:
        alike: dict[object, list[int]] = {}
        for client in sorted(fits, key=lambda client: -len(fits[client].batches)):
            fit = fits[client]
            kind = fit.trained, fit.mode, fit.training, tuple(fit.rates.items()), fit.loss is None
            alike.setdefault(kind, []).append(client)
        answers: dict[int, Fitted] = {}
        for clients in alike.values():
            answers.update(zip(clients, self.fit([fits[client] for client in clients]), strict=True))
        return answers

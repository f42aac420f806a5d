"""Runs a cohort's clients in lockstep, and trains together those that ask for the same kind of fit."""

from collections.abc import Sequence

import torch

from rayfl.data.federation import Federation
from rayfl.engine.cohort.lockstep import lockstep
from rayfl.engine.cohort.program import Program
from rayfl.engine.cohort.stack import StackedFit
from rayfl.engine.contract import Engine, Fit, Fitted, Work
from rayfl.models.network import Mode, Network


class CohortEngine(Engine):
    def __init__(self, network: Network, federation: Federation, device: torch.device) -> None:
        super().__init__(network, federation, device)
        self._programs: dict[Mode, Program] = {}

    def run(self, cohort: Sequence[Work]) -> None:
        lockstep(cohort, self._serve)

    @torch.enable_grad()
    def _serve(self, fits: dict[int, Fit]) -> dict[int, Fitted]:
        alike: dict[object, list[int]] = {}
        for client in sorted(fits, key=lambda client: -len(fits[client].batches)):
            fit = fits[client]
            alike.setdefault((fit.trained, fit.mode, fit.training, fit.loss is None), []).append(client)
        answers: dict[int, Fitted] = {}
        for clients in alike.values():
            fitted = StackedFit(self, self._program, [fits[client] for client in clients]).run()
            answers.update(zip(clients, fitted, strict=True))
        return answers

    def _program(self, mode: Mode) -> Program:
        if mode not in self._programs:
            self._programs[mode] = Program(self.network, mode)
        return self._programs[mode]

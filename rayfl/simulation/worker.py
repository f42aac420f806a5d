"""A worker holds a job's model and engine on one device, and can run any of its clients."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial

import torch

from rayfl.core.client import Client
from rayfl.core.errors import RunError
from rayfl.core.randomness import seed_also, seed_of, seed_python
from rayfl.core.tensors import Tensors, flatten, unflatten
from rayfl.core.training import Training
from rayfl.core.transfers import copied_together
from rayfl.data.dataset import Array
from rayfl.engine.choice import ENGINES
from rayfl.engine.client import EngineClient, RoundContext
from rayfl.engine.cohort.program import Program
from rayfl.engine.contract import Submit
from rayfl.models.network import EVALUATION
from rayfl.simulation.common_work import CommonWork
from rayfl.simulation.job import Job
from rayfl.simulation.kept_tensors import with_tensors_on
from rayfl.simulation.plan import Cohort
from rayfl.storage.run_state import Broadcast
from rayfl.storage.saved_states import SavedState, copy_of, loaded


class Worker:
    def __init__(self, job: Job, device: torch.device) -> None:
        seed_also(device)
        job.network.module.to(device)
        self.job = job = job if device.type == "cpu" else _with_kept_tensors_on(job, device)
        self.device = device
        self.engine = ENGINES[job.engine.name](job.network, job.federation, device, job.engine.precision)
        self._initial = copied_together([job.initial], device)[0]
        self._personalizing: dict[str, Worker] = {}
        self.common_work: CommonWork | None = None
        self.last_exchange: dict[tuple[str, bytes], Tensors] = {}  # by personalizer and the weights' digest

    def personalizing(self, label: str) -> "Worker":
        """The worker for a personalizer's network."""
        stage = self.job.personalizations[label]
        if stage.network is self.job.network:
            return self
        if label not in self._personalizing:
            job = replace(self.job, network=stage.network, initial=stage.initial, engine=stage.engine)
            self._personalizing = {label: Worker(job, self.device)}
        return self._personalizing[label]

    @cached_property
    def evaluation(self) -> Program:
        """The model's forward pass for many clients at once, if it runs on the cohort engine."""
        return Program(self.job.network, EVALUATION)

    def context(self, broadcast: Broadcast, round: int, training: Training) -> RoundContext:
        shared, flat_extras = copied_together([broadcast.weights, broadcast.extras], self.device)
        tensors, extras = self._initial | shared, unflatten(flat_extras)
        weights = {name: tensors[name] for name in self.job.initial}
        job = self.job
        return RoundContext(
            job.seed, round, job.rounds, training, weights, job.private, extras, step_limit=job.step_limit
        )

    def clients(
        self,
        context: RoundContext,
        cohort: Cohort,
        saved: Mapping[int, SavedState],
        rows: dict[int, Array] | None = None,
    ) -> list[EngineClient]:
        """A client that is in `rows` trains on those, and not on its own."""
        clients, kept = [], [saved.get(index, {}) for index in cohort]
        is_cpu = self.device.type == "cpu"
        states = map(copy_of, kept) if is_cpu else copied_together(list(map(loaded, kept)), self.device)
        for index, state in zip(cohort, states, strict=True):
            trained_on = rows[index] if rows and index in rows else self.job.federation.train.of(index)
            clients.append(EngineClient(self.engine, context, index, trained_on, state))
        return clients

    def run(
        self,
        method: Callable[[Client], None],
        context: RoundContext,
        clients: list[EngineClient],
        then: Callable[[EngineClient], None] = lambda client: None,
    ) -> None:
        """Apply `method` to each of a cohort's clients, and call `then` on each as it ends."""

        def work(client: EngineClient, submit: Submit) -> None:
            client.begin(submit)
            method(client)
            client.finish()
            then(client)

        common = context.weights | flatten(context.broadcast)
        versions = [tensor._version for tensor in common.values()]
        for together in ([client] for client in clients) if self.job.keeps_clients_apart else [clients]:
            seed_python(seed_of(context.seed, context.round, together[0].index, "cohort"))
            self.engine.run([partial(work, client) for client in together])
        for (name, tensor), version in zip(common.items(), versions, strict=True):
            if tensor._version != version:
                raise RunError(
                    f"the method changed {name!r} in place, but other clients start from the same tensor. "
                    "Make a new tensor, and pass new weights to client.load."
                )


def _with_kept_tensors_on(job: Job, device: torch.device) -> Job:
    """A method or a task may have kept tensors from `prepare`, which ran on the CPU."""
    stages = job.personalizations
    live = [job.network.module, *(stage.network.module for stage in stages.values())]
    kept = job.algorithm, job.update_steps, job.network.task, {label: s.method for label, s in stages.items()}
    algorithm, steps, job.network.task_on_gpu, methods = with_tensors_on(kept, device, live)
    moved = {label: replace(stage, method=methods[label]) for label, stage in stages.items()}
    return replace(job, algorithm=algorithm, update_steps=steps, personalizations=moved)

"""The stage after the rounds: each client makes its own model from the federated result.

A client starts from the global weights and its private ones. The algorithm's `localize` runs first, if it has
one, and then the personalizer, if there is one. The run's state never changes, and no personal model is
stored: whoever needs one asks for its cohort here, and gets the same bits every time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from rayfl.core.client import Client
from rayfl.core.errors import DivergenceError
from rayfl.core.methods import ExchangingPersonalizer, Method
from rayfl.core.tensors import Tensors, are_finite, first_not_finite, flatten
from rayfl.engine.client import EngineClient, RoundContext
from rayfl.simulation.exchange import mean_contribution
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort, form_cohorts
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast
from rayfl.storage.saved_states import SavedState, loaded


class ClientModel(NamedTuple):
    client: EngineClient
    weights: Tensors
    start: Tensors  # before the personalizer
    has_diverged: bool  # so that it is back at the weights that it had before
    logged: dict[str, float]  # by the personalizer, or else by `localize`


@dataclass(frozen=True)
class CohortModels:
    worker: Worker  # whose network these weights are for
    predictor: Method  # whose `deployed` sets a model up for prediction
    models: list[ClientModel]

    @contextmanager
    def deployed(self, model: ClientModel) -> Iterator[None]:
        """Make the worker's network this client's model."""
        with self.predictor.deployed(model.client):
            self.worker.job.network.load(model.weights)
            yield


def personal_cohorts(job: Job, personalizer: str | None) -> list[Cohort]:
    """The scored clients, in the cohorts in which they make their models. The rounding depends on these."""
    size = job.personal_cohort_size if personalizer else job.cohort_size
    return form_cohorts(job.scored, job.scored_federation.train.sizes(), size)


def personalize(
    worker: Worker,
    broadcast: Broadcast,
    cohorts: Iterable[Cohort],
    saved: Mapping[int, SavedState],
    personalizer: str | None,
    keeps_epochs: bool = False,
) -> Iterator[CohortModels]:
    """Each cohort's models under the personalizer of this label, or under the algorithm alone."""
    job = worker.job
    stage = job.personalizations[personalizer] if personalizer else None
    predictor: Method = job.algorithm
    localizes = job.algorithm.localizes
    if stage is None:
        host, context = worker, worker.context(broadcast, 0, job.training)
    else:
        host = worker.personalizing(stage.method.title)
        renamed = Broadcast(stage.rename(broadcast.weights), broadcast.extras)
        context = host.context(renamed, 0, stage.method.training(job.training))
        if stage.method.has_hook("deployed"):
            predictor = stage.method
        if isinstance(stage.method, ExchangingPersonalizer):
            mean = mean_contribution(stage.method, host, context)
            context = replace(context, broadcast=context.broadcast | {"mean": mean})
            saved, localizes = {}, False
    context = replace(context, keeps_epochs=keeps_epochs)

    for cohort in cohorts:
        states, diverged, logged = saved, set[int](), [dict[str, float]() for _ in cohort]
        if localizes:
            states, diverged, logged = _localize(worker, broadcast, cohort, saved)
        if stage:
            states = {c: stage.rename(loaded(states[c]), "weights/") for c in cohort if c in states}
        clients = host.clients(context, cohort, states)
        starts = [client.weights for client in clients]
        if stage:
            diverged = _apply(stage.method.personalize, stage.method.title, host, context, clients, starts)
            logged = [client.logged() for client in clients]
        models = [
            ClientModel(client, client.weights, start, client.index in diverged, values)
            for client, start, values in zip(clients, starts, logged, strict=True)
        ]
        yield CohortModels(host, predictor, models)


def _localize(
    worker: Worker, broadcast: Broadcast, cohort: Cohort, saved: Mapping[int, SavedState]
) -> tuple[dict[int, Tensors], set[int], list[dict[str, float]]]:
    """The clients' saved tensors, with the weights that the algorithm makes; who diverged; and their logs."""
    algorithm = worker.job.algorithm
    context = worker.context(broadcast, 0, worker.job.training)
    clients = worker.clients(context, cohort, saved)
    starts = [client.weights for client in clients]
    diverged = _apply(algorithm.localize, algorithm.title, worker, context, clients, starts)
    states = {c.index: c.to_save() | flatten({"weights": c.weights}) for c in clients}
    return states, diverged, [client.logged() for client in clients]


def _apply(
    hook: Callable[[Client], None],
    title: str,
    worker: Worker,
    context: RoundContext,
    clients: list[EngineClient],
    starts: list[Tensors],
) -> set[int]:
    """Run the hook on the clients that have data. It returns those that diverged, back at their start."""
    if with_data := [client for client in clients if client.samples]:
        worker.run(hook, context, with_data)
    diverged: set[int] = set()
    if are_finite(tensor for client in clients for tensor in client.weights.values()):
        return diverged
    for client, start in zip(clients, starts, strict=True):
        if name := first_not_finite(client.weights):
            if worker.job.on_divergence == "stop":
                raise DivergenceError(
                    f"client {worker.job.federation.names[client.index]} diverged under {title}: tensor "
                    f"{name} is not finite. Lower its lr, or set on_divergence: exclude to go on."
                )
            client.load(start)
            diverged.add(client.index)
    return diverged

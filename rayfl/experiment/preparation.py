"""Turns an experiment into a job. Whatever can be refused is refused here, before any actor starts."""

import json
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer, Setup
from rayfl.core.options import Options
from rayfl.core.randomness import generator
from rayfl.core.user_code import source_digest
from rayfl.data.building import build_federation
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.choice import choose_engine
from rayfl.engine.cohort.proof import obstacle
from rayfl.experiment.reading import explained, references
from rayfl.experiment.schema import Experiment
from rayfl.models.building import build_network, prepare_method
from rayfl.simulation.job import Job, Personalization
from rayfl.simulation.state import short_hash

_EXAMPLES = 9


@dataclass(frozen=True)
class Prepared:
    experiment: Experiment  # with its engine resolved
    job: Job
    engine_reason: str
    inputs: dict[str, str]  # hashes of what the federated stage reads from outside the experiment
    personalizer_code: dict[str, dict[str, str]]  # likewise, by label
    notices: list[str]

    def stage_key(self) -> str:
        """A hash of all that determines the federated stage and its log."""
        settings = self.experiment.to_dict()
        del settings["runtime"], settings["personalize"]
        settings["eval"] = [
            self.experiment.eval.every,
            [d.to_dict() for d in self.experiment.eval.during_rounds],
        ]
        return short_hash(json.dumps([settings, self.inputs]).encode())


def prepare(experiment: Experiment, built: tuple[Federation, str] | None = None) -> Prepared:
    """`built` is the experiment's federation and its digest, if the caller has them already."""
    federation = built[0] if built else build_federation(experiment.data)
    if not federation.held_out:
        raise InputError("data.split leaves no client any validation or test data, so nothing can be scored")
    is_new = _new_clients(experiment, federation)
    participants = experiment.participants(int(np.count_nonzero(federation.train.sizes()[~is_new])))
    rows, classes = federation.train.numbers, len(federation.classes)
    examples, _ = federation.samples(rows[np.linspace(0, len(rows) - 1, _EXAMPLES, dtype=int)])
    network = build_network(experiment.model, examples, classes, experiment.seed)
    algorithm, network, _ = prepare_method(experiment.algorithm, network, examples, classes, experiment.seed)
    setup = Setup(network.layout, experiment.train, experiment.rounds, federation.clients)
    algorithm.check(setup)
    _check_batch_size("train", setup)
    for diagnostic in experiment.eval.diagnostics:
        diagnostic.check(network)

    engine, reason = choose_engine(
        experiment.engine, algorithm, network, examples, participants, experiment.train.batch_size
    )
    job = Job(
        seed=experiment.seed,
        federation=federation,
        network=network,
        initial=network.read(),
        algorithm=algorithm,
        training=experiment.train,
        rounds=experiment.rounds,
        participants=participants,
        is_new=is_new,
        engine=engine,
        on_divergence=experiment.on_divergence,
        conditions=experiment.conditions,
    )
    notices = federation.notices()
    for method in experiment.personalize:
        job.personalizations[method.title] = _personalization(method, job, examples, notices)
    return Prepared(
        experiment=experiment.model_copy(update={"engine": engine}),
        job=job,
        engine_reason=reason,
        inputs={"data": built[1] if built else federation.digest()}
        | _code(experiment.model)
        | _code(experiment.algorithm),
        personalizer_code={method.title: _code(method) for method in experiment.personalize},
        notices=notices,
    )


def _new_clients(experiment: Experiment, federation: Federation) -> Array:
    candidates, is_new = np.flatnonzero(federation.train.sizes()), np.zeros(federation.clients, bool)
    if experiment.new_clients >= len(candidates):
        raise InputError(
            f"new_clients is {experiment.new_clients}, but only {len(candidates)} clients have data"
        )
    is_new[
        generator(experiment.data.seed, "new clients").choice(
            candidates, experiment.new_clients, replace=False
        )
    ] = True
    return is_new


def _personalization(method: Personalizer, job: Job, examples: Tensor, notices: list[str]) -> Personalization:
    key, engine = f"personalize.{method.title}", job.engine
    method, network, names = prepare_method(
        method, job.network, examples, len(job.federation.classes), job.seed
    )
    with explained(f"{key}: "):
        setup = Setup(network.layout, method.training(job.training), job.rounds, job.federation.clients)
    method.check(setup)
    _check_batch_size(key, setup)
    if network is job.network:
        return Personalization(method, network, job.initial, names, engine)
    if engine.name == "cohort" and (problem := obstacle(network, examples)):
        engine = engine.model_copy(update={"name": "loop"})
        notices.append(f"{method.title} runs on the loop engine: {problem}.")
    return Personalization(method, network, network.read(), names, engine)


def _check_batch_size(key: str, setup: Setup) -> None:
    if setup.training.batch_size == 1 and setup.layout.select("batchnorm"):
        raise InputError(f"{key}.batch_size is 1, but the model's BatchNorm layers need at least 2")


def _code(settings: Options) -> dict[str, str]:
    return {reference: source_digest(reference) for reference in references(settings)}

"""Turns an experiment into a job. Whatever can be refused is refused here, before any actor starts."""

from dataclasses import dataclass

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.methods import Setup
from rayfl.core.options import Options
from rayfl.core.user_code import source_digest
from rayfl.data.building import build_federation
from rayfl.engine.choice import choose_engine
from rayfl.experiment.reading import explained, references
from rayfl.experiment.schema import Experiment
from rayfl.models.building import build_network
from rayfl.simulation.job import Job

_EXAMPLES = 9


@dataclass(frozen=True)
class Prepared:
    experiment: Experiment  # with its engine resolved
    job: Job
    engine_reason: str
    inputs: dict[str, str]  # hashes of what the federated stage reads from outside the experiment
    personalizer_code: dict[str, dict[str, str]]  # likewise, by label


def prepare(experiment: Experiment) -> Prepared:
    federation = build_federation(experiment.data)
    participants = experiment.participants(int(np.count_nonzero(federation.train.sizes())))
    if not federation.held_out:
        raise InputError("data.split leaves no client any validation or test data, so nothing can be scored")
    rows = federation.train.numbers
    examples, _ = federation.samples(rows[np.linspace(0, len(rows) - 1, _EXAMPLES, dtype=int)])
    network = build_network(experiment.model, examples, len(federation.classes), experiment.seed)
    _check_methods(experiment, Setup(network.layout, experiment.train, experiment.rounds, federation.clients))

    initial = network.read()
    engine, reason = choose_engine(
        experiment.engine, experiment.algorithm, network, examples, participants, experiment.train.batch_size
    )
    job = Job(
        seed=experiment.seed,
        federation=federation,
        network=network,
        initial=initial,
        algorithm=experiment.algorithm,
        training=experiment.train,
        rounds=experiment.rounds,
        participants=participants,
        engine=engine,
        on_divergence=experiment.on_divergence,
    )
    return Prepared(
        experiment=experiment.model_copy(update={"engine": engine}),
        job=job,
        engine_reason=reason,
        inputs={"data": federation.digest()} | _code(experiment.model) | _code(experiment.algorithm),
        personalizer_code={method.title: _code(method) for method in experiment.personalize},
    )


def _check_methods(experiment: Experiment, setup: Setup) -> None:
    experiment.algorithm.check(setup)
    trainings = {"train": experiment.train}
    for method in experiment.personalize:
        with explained(f"personalize.{method.title}: "):
            trainings[f"personalize.{method.title}"] = method.training(experiment.train)
        method.check(setup)
    for key, training in trainings.items():
        if training.batch_size == 1 and setup.layout.select("batchnorm"):
            raise InputError(f"{key}.batch_size is 1, but the model's BatchNorm layers need at least 2")


def _code(settings: Options) -> dict[str, str]:
    return {reference: source_digest(reference) for reference in references(settings)}

"""Turns an experiment into a job. Whatever can be refused is refused here, before any actor starts."""

import json
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer, Setup
from rayfl.core.options import Options
from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors, digest
from rayfl.core.user_code import source_digest
from rayfl.data.building import build_federation
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.choice import choose_engine
from rayfl.engine.cohort.proof import obstacle
from rayfl.experiment.misfits import check_batch_size, check_diagnostic, check_task
from rayfl.experiment.reading import explained, references
from rayfl.experiment.schema import Experiment
from rayfl.models.building import build_network, prepare_method
from rayfl.models.foundation.frozen import FrozenWeight
from rayfl.models.network import Network
from rayfl.models.rouge import rouge1
from rayfl.models.tasks import Generation, Task
from rayfl.simulation.devices import using_threads
from rayfl.simulation.job import Job, Personalization
from rayfl.simulation.state import short_hash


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
        del settings["runtime"], settings["personalize"], settings["engine"]["personal_cohort_size"]
        settings["eval"] = [
            self.experiment.eval.every,
            [d.to_dict() for d in self.experiment.eval.during_rounds],
        ]
        return short_hash(json.dumps([settings, self.inputs]).encode())

    def scores_key(self, fingerprint: str | None, label: str) -> str:
        """A hash of all that determines a method's scores."""
        experiment = self.experiment
        parts: list[object] = [
            fingerprint,
            list(self.inputs.values()),
            experiment.eval.panel,
            label.endswith(".shared"),
        ]
        parts.append(self.job.network.pass_size)
        parts += [part.to_dict() for part in (experiment.task, *experiment.eval.diagnostics)]
        for method in experiment.personalize:
            if method.title == label:
                parts += [method.to_dict() | {"label": None}, self.personalizer_code[label]]
                parts.append(self.job.personal_cohort_size)
        return short_hash(json.dumps(parts).encode())


def prepare(experiment: Experiment, built: tuple[Federation, str] | None = None) -> Prepared:
    """`built` is the experiment's federation and its digest, if the caller has them already."""
    federation, data_digest = built or build_data(experiment)
    with using_threads(experiment.engine.threads):
        return _prepare(experiment, federation, data_digest)


def _prepare(experiment: Experiment, federation: Federation, data_digest: str) -> Prepared:
    if not federation.held_out:
        raise InputError("data.split leaves no client any validation or test data, so nothing can be scored")
    is_new = _new_clients(experiment, federation)
    participants = experiment.participants(int(np.count_nonzero(federation.train.sizes()[~is_new])))
    federation, task, notices = _for_the_task(experiment, federation)
    rows, classes = federation.train.numbers, len(federation.classes)
    examples, y = federation.samples(
        rows[np.linspace(0, len(rows) - 1, experiment.model.examples, dtype=int)]
    )
    network = build_network(experiment.model, examples, classes, experiment.seed, task)
    check_task(network, examples, y)
    algorithm, network, _ = prepare_method(experiment.algorithm, network, examples, classes, experiment.seed)
    setup = Setup(network.layout, experiment.train, experiment.rounds, federation.clients)
    algorithm.check(setup)
    check_batch_size("train", setup)
    for diagnostic in experiment.eval.diagnostics:
        check_diagnostic(diagnostic, network)

    engine, reason = choose_engine(
        experiment.engine,
        algorithm,
        network,
        examples,
        participants,
        federation.clients,
        experiment.train.batch_size,
        experiment.model.needs_loop,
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
    for method in experiment.personalize:
        algorithm.accept(method)
        job.personalizations[method.title] = _personalization(method, job, examples, notices)
    return Prepared(
        experiment=experiment.model_copy(update={"engine": engine}),
        job=job,
        engine_reason=reason,
        inputs={"data": data_digest}
        | _frozen_weights(network)
        | _code(experiment.task)
        | _code(experiment.model)
        | _code(experiment.algorithm),
        personalizer_code={method.title: _code(method) for method in experiment.personalize},
        notices=notices,
    )


def build_data(experiment: Experiment) -> tuple[Federation, str]:
    federation = build_federation(experiment.data, experiment.task.numeric)
    return federation, federation.digest()


def _for_the_task(experiment: Experiment, federation: Federation) -> tuple[Federation, Task, list[str]]:
    """Text becomes tokens, and the task sees the training labels. Last come the notices."""
    task, notices = experiment.task.model_copy(), federation.notices()
    if federation.is_text != isinstance(task, Generation):
        raise InputError(
            f"task: {task.title} does not fit the data. Instructions, and only they, take task: generation."
        )
    if isinstance(task, Generation):
        answers = federation.x[:, 2].astype(object)
        x, cut = experiment.model.tokenized(federation.x, task.max_new_tokens)
        federation, notices = (
            replace(federation, x=x, answers=answers),
            notices + cut,
        )
        if "rouge1" in task.metrics and (blind := sum(not rouge1(a, a) for a in answers)):
            notices.append(
                f"{blind} of {len(x)} answers have no word of a-z or 0-9, so ROUGE-1 is 0 even where they "
                "are matched. task.metrics: exact_match works in any script."
            )
    task.prepare(torch.from_numpy(federation.y[federation.train.numbers]))
    return federation, task, notices


def _frozen_weights(network: Network) -> dict[str, str]:
    """No checkpoint holds a backbone, so a run must meet the same one again."""
    frozen: Tensors = {name: t for name, t in network.tensors().items() if isinstance(t, FrozenWeight)}
    return {"backbone": digest(frozen).hex()} if frozen else {}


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
    check_batch_size(key, setup)
    if network is job.network:
        return Personalization(method, network, job.initial, names, engine)
    if engine.name == "cohort" and (problem := obstacle(network, examples)):
        engine = engine.model_copy(update={"name": "loop"})
        notices.append(f"{method.title} runs on the loop engine: {problem}.")
    return Personalization(method, network, network.read(), names, engine)


def _code(settings: Options) -> dict[str, str]:
    return {reference: source_digest(reference) for reference in references(settings)}

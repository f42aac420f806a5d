"""Turns an experiment into a job. Whatever can be refused is refused here, before any actor starts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from rayfl.config.build_record import ROUNDS, build_record, model_marks, own_sources
from rayfl.config.identity import Identity
from rayfl.config.messages import explained
from rayfl.config.schema import Experiment
from rayfl.core.errors import InputError
from rayfl.core.methods import ExchangingPersonalizer, Personalizer, Setup
from rayfl.core.notices import Caution
from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors
from rayfl.core.user_imports import Importable
from rayfl.data.assignment import choose_new_clients
from rayfl.data.building import build_federation
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.data.wording import short_list
from rayfl.engine.choice import EngineVerdicts, choose_engine, unsupported_on
from rayfl.evaluation.coverage import regression_cautions
from rayfl.models.building import build_network, prepare_method
from rayfl.models.tasks import Task
from rayfl.runner.resources import FindsGpu, finds_gpu_here
from rayfl.runner.round_components import with_round_components
from rayfl.runner.samples import encode_for
from rayfl.runner.stored_code import OwnCode
from rayfl.runner.validation import check_batch_size, check_diagnostic, check_private_groups, check_task
from rayfl.runner.warm_start import WarmStart
from rayfl.simulation.attacks import LabelFlipAttack
from rayfl.simulation.devices import using_threads
from rayfl.simulation.job import Job, Personalization
from rayfl.simulation.participation import PooledSampler, UniformSampler


@dataclass(frozen=True)
class Prepared:
    identity: Identity
    job: Job
    engine_reason: str
    notices: list[str]
    tensor_names: dict[str, str]  # of the model's own tensors, in the network that the algorithm has prepared
    code: OwnCode
    init: Tensors | None  # the weights of a warm start, as they were read

    @property
    def experiment(self) -> Experiment:
        """With its engine resolved."""
        return self.identity.experiment


def prepare(
    experiment: Experiment,
    built: tuple[Federation, str] | None = None,
    is_stored: bool = False,
    finds_gpu: FindsGpu = finds_gpu_here,
    verdicts: EngineVerdicts | None = None,
) -> Prepared:
    """`built` is the experiment's federation and its digest, if the caller has them already.

    With `is_stored`, a folder has trained the experiment, so the engine that it names is not refused.
    `verdicts` saves time where many experiments are only planned.
    """
    federation, data_digest = built or build_data(experiment)
    with using_threads(experiment.engine.threads):
        return _prepare(experiment, federation, data_digest, is_stored, finds_gpu, verdicts)


def _prepare(
    experiment: Experiment,
    federation: Federation,
    data_digest: str,
    is_stored: bool,
    finds_gpu: FindsGpu,
    verdicts: EngineVerdicts | None,
) -> Prepared:
    if not federation.held_out:
        raise InputError("data.split leaves no client any validation or test data, so nothing can be scored")
    if experiment.early_stopping and "val" not in federation.held_out:
        raise InputError("early_stopping needs validation data. Set data.split.val, such as 0.1")
    is_new = choose_new_clients(federation.train, experiment.new_clients, experiment.data.seed)
    participants = experiment.participants(int(np.count_nonzero(federation.train.sizes()[~is_new])))
    if experiment.asynchronous:
        participants = experiment.asynchronous.arrivals
    faulty = _faulty_clients(experiment, federation, is_new)
    sample = _scored_sample(experiment, federation, is_new, faulty)
    federation, task, inputs, notices = encode_for(experiment, federation, is_new)
    federation = _under_attack(experiment, federation, task, faulty, notices)
    rows, classes = federation.train.numbers, len(federation.classes)
    examples, y = federation.whole_samples(
        rows[np.linspace(0, len(rows) - 1, experiment.model.examples, dtype=int)]
    )
    network = build_network(experiment.model, examples, classes, experiment.seed, task, federation, inputs)
    notices += network.notices
    start = None if experiment.init is None else WarmStart(Path(experiment.init))
    if start:
        start.require_vocabulary(federation)
        start.load_model(network)
    check_task(network, examples, y)
    algorithm, network, names = prepare_method(
        experiment.algorithm, network, examples, classes, experiment.seed
    )
    if start:
        notices += start.load_additions(network, names)
        notices += start.data_cautions(experiment, federation, data_digest)
    of_model = model_marks(experiment, network)
    setup = Setup(network.layout, experiment.train, experiment.rounds, federation.clients)
    check_private_groups(algorithm)
    algorithm.check(setup)
    check_batch_size("train", setup)
    for diagnostic in experiment.eval.diagnostics:
        check_diagnostic(diagnostic, network)

    runtime = experiment.runtime
    engine, reason = choose_engine(
        experiment.engine,
        algorithm,
        network,
        federation,
        participants,
        federation.clients if sample is None else len(sample),
        experiment.train.batch_size,
        experiment.model.needs_loop,
        is_stored,
        lambda: finds_gpu(runtime) if runtime.gpus_per_actor is None else runtime.gpus_per_actor > 0,
        verdicts,
        runtime.gpus_per_actor,
    )
    resolved = experiment.model_copy(update={"engine": engine})
    if engine.name == "compiled" and runtime.gpus_per_actor:
        notices.append(Caution("The compiled engine runs on the CPU, so runtime.gpus_per_actor is not used."))
    if isinstance(reason, Caution):
        notices.append(reason)
        reason = "as this folder was made"
        if engine.name == "compiled":
            engine, reason = engine.model_copy(update={"name": "loop"}), "in place of compiled"
    sampler = PooledSampler if algorithm.pools_data else UniformSampler
    job = Job(
        seed=experiment.seed,
        federation=federation,
        network=network,
        initial=network.read(),
        algorithm=algorithm,
        training=experiment.train,
        rounds=experiment.rounds,
        engine=engine,
        on_divergence=experiment.on_divergence,
        sampler=sampler(experiment.seed, federation.train, is_new, participants, experiment.conditions),
        scored_sample=sample,
        faulty=faulty,
    )
    for method in experiment.personalize:
        algorithm.accept(method)
        if (
            isinstance(method, ExchangingPersonalizer)
            and job.has_personal_models
            and not algorithm.has_shared_model
        ):
            raise InputError(
                f"{method.title} starts from a whole shared model, which {algorithm.title} does not train. "
                "Use it after an algorithm such as fedavg or fedrod."
            )
        job.personalizations[method.title] = _personalization(method, job, examples, notices, verdicts)
    notices += regression_cautions(job)
    for _, _, sources in own_sources(experiment, job):
        job.own_modules.append(Importable(sources))
    record = build_record(experiment, job, of_model)
    components = with_round_components(experiment, job)
    job, notices = components.job, notices + components.notices
    record[ROUNDS] |= components.marks
    init = start.digest if start else None
    identity = Identity.of(resolved, data_digest, network, record, init, components.inputs)
    return Prepared(
        identity, job, reason, notices, names, OwnCode.of(experiment, job), start.tensors if start else None
    )


def build_data(experiment: Experiment) -> tuple[Federation, str]:
    federation = build_federation(experiment.data, experiment.task.label_kind, experiment.new_clients)
    return federation, federation.digest()


def _faulty_clients(experiment: Experiment, federation: Federation, is_new: Array) -> Array:
    """They follow `data.seed`, so that every `seed` is scored on the same clients."""
    if experiment.attack is None:
        return np.zeros(0, np.int64)
    eligible = np.flatnonzero((federation.train.sizes() > 0) & ~is_new)
    return experiment.attack.choose_faulty(eligible, experiment.data.seed)


def _under_attack(
    experiment: Experiment, federation: Federation, task: Task, faulty: Array, notices: list[str]
) -> Federation:
    if (attack := experiment.attack) is None or not len(faulty):
        return federation
    notices.append(
        f"{len(faulty):,} of the {federation.clients:,} clients are faulty, and are left out of the scores: "
        f"{short_list(federation.names[faulty].tolist())}."
    )
    if not isinstance(attack, LabelFlipAttack):
        return federation
    if not task.provides("classes"):
        raise InputError(
            f"attack: label_flip needs one class for each sample, which the task {task.title} lacks. "
            "Use another attack, such as sign_flip."
        )
    return attack.poisoned(federation, faulty)


def _scored_sample(
    experiment: Experiment, federation: Federation, is_new: Array, faulty: Array
) -> Array | None:
    """New clients have results of their own, and so a sample of their own. None stands for all clients."""
    if experiment.eval.clients is None and not len(faulty):
        return None
    size, is_honest = experiment.eval.clients or federation.clients, ~is_new
    is_honest[faulty] = False
    random, groups = (
        generator(experiment.data.seed, "scored clients"),
        map(np.flatnonzero, (is_honest, is_new)),
    )
    sample = np.sort(np.concatenate([random.choice(g, min(size, len(g)), replace=False) for g in groups]))
    for split in federation.held_out:
        if not federation.splits[split].sizes(sample).any():
            key, fix = (
                ("eval.clients", "Raise it") if experiment.eval.clients else ("attack.share", "Lower it")
            )
            raise InputError(f"{key}: none of the {len(sample):,} clients has {split} data. {fix}.")
    return sample if len(sample) < federation.clients else None


def _personalization(
    method: Personalizer, job: Job, examples: Tensor, notices: list[str], verdicts: EngineVerdicts | None
) -> Personalization:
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
    if problem := unsupported_on(engine, network, job.federation, verdicts):
        engine = engine.model_copy(update={"name": "loop"})
        notices.append(f"{method.title} runs on the loop engine: {problem}.")
    return Personalization(method, network, network.read(), names, engine)

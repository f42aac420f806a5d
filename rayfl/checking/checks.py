"""The checks. Each gives what it found wrong, or nothing; or it raises `SkippedError`."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import torch

from rayfl.checking.dry_run import ROUNDS, DryRun, SmallExperiment
from rayfl.checking.memory import attributes, is_users
from rayfl.core.errors import DivergenceError, InputError
from rayfl.core.methods import Method, Personalizer
from rayfl.core.randomness import global_states, seeded_torch
from rayfl.core.tensors import Tensors, digest, flatten
from rayfl.engine.choice import unsupported_on
from rayfl.engine.client import EngineClient
from rayfl.launch import open_backend
from rayfl.models.probes import mixed_samples
from rayfl.personalize import PERSONALIZERS
from rayfl.runner.resuming import begin_run
from rayfl.simulation.devices import repeatable
from rayfl.simulation.job import Job
from rayfl.simulation.personalization import personalize
from rayfl.simulation.worker import Worker
from rayfl.storage.checkpoints import Checkpoints
from rayfl.storage.folder import RunFolder
from rayfl.storage.run_state import Broadcast

_LOOP = {"engine.name": "loop"}
_ENGINE_ADVICE = {
    "compiled": "The model is traced once, so a later change to it is missed. Set needs_loop.",
    "cohort": "A cohort's clients share client.model, so a tensor of it is not the client's own during a "
    "fit. Use client.weights and step.weights, or set needs_loop.",
}
_KEEP = "Keep what must last in client.state or server.state, and draw from client.generator."


class SkippedError(Exception):
    """The check does not apply."""


class Checks:
    def __init__(self, small: SmallExperiment) -> None:
        self._prepare = small.prepare
        self._experiment = small.experiment

    @cached_property
    def _expected(self) -> Tensors:
        return self._outcome()

    @cached_property
    def _on_loop(self) -> Tensors:
        return self._outcome(_LOOP)

    def _outcome(self, changes: Mapping[str, Any] | None = None) -> Tensors:
        return DryRun(self._prepare(changes)).run_until().outcome()

    def repeats(self) -> str | None:
        name = difference(self._expected, self._outcome())
        if name is None:
            return None
        return f"{name} differs in a second run. Is a generator unseeded, or used on import? {_KEEP}"

    def state_on_self(self) -> str | None:
        dry_run = DryRun(self._prepare())
        methods = [
            dry_run.job.algorithm,
            *(stage.method for stage in dry_run.job.personalizations.values()),
        ]
        before = list(map(attributes, methods))
        dry_run.run_until().outcome()
        for method, old in zip(methods, before, strict=True):
            if changed := [name for name, value in attributes(method).items() if old.get(name) != value]:
                return f"{method.title} changes self.{changed[0]}, which no other actor would see. {_KEEP}"
        return None

    def client_order(self) -> str | None:
        """In a second round, so that clients have states."""
        ours, theirs = (DryRun(self._prepare(_LOOP)).run_until(1) for _ in range(2))
        cohort = tuple(range(ours.job.federation.clients))
        name = difference(_updates(ours, cohort), _updates(theirs, cohort[::-1]))
        if name is None:
            return None
        return (
            f"{name} depends on which clients went before. NumPy's and Python's global generators do that, "
            f"and so does anything that clients share. {_KEEP}"
        )

    def actor_count(self) -> str | None:
        spread = DryRun(*(self._prepare() for _ in range(4))).run_until().outcome()
        name = difference(self._expected, spread)
        if name is None:
            return None
        return f"{name} differs on three actors: something is kept in a process. {_KEEP}"

    def resume(self) -> str | None:
        first, second = DryRun(self._prepare()), DryRun(self._prepare())
        with tempfile.TemporaryDirectory() as folder:
            checkpoints = Checkpoints(Path(folder))
            first.state.clients = checkpoints.new_store(first.job.federation.clients, 0)
            checkpoints.save(first.run_until(ROUNDS - 1).state, first.log)
            second.state, second.log = checkpoints.restore(print) or (second.state, [])
            name = difference(self._expected, second.run_until().outcome())
        if name is None:
            return None
        return f"{name} differs after a resume: something is in no checkpoint. {_KEEP}"

    def engines(self) -> str | None:
        """Each engine that can run the experiment, since a machine with a GPU would choose another."""
        job = self._prepare().job
        if job.engine.name == "loop":
            raise SkippedError("it runs on the loop engine alone")
        if draws_random_numbers(job):
            raise SkippedError("the model draws random numbers, which the engines do differently")
        for engine, advice in _ENGINE_ADVICE.items():
            if unsupported_on(job.engine.model_copy(update={"name": engine}), job.network, job.federation):
                continue
            ours = self._expected if engine == job.engine.name else self._outcome({"engine.name": engine})
            if name := difference(ours, self._on_loop, 1e-2):
                return f"{name} differs between the {engine} and loop engines. {advice}"
        return None

    def samples_apart(self) -> str | None:
        network = self._prepare().job.network
        return mixed_samples(network) if network.survey.variation == "batch" else None

    def server_learns(self) -> str | None:
        dry_run = DryRun(self._prepare())
        job = dry_run.job
        shared = [name for name in job.network.layout.parameters() if name not in job.private]
        if not shared:
            raise SkippedError("the clients share no weights")
        weights = dry_run.run_until().state.broadcast.weights
        if not all(weights[name].equal(job.initial[name]) for name in shared):
            return None
        return (
            f"the global model is unchanged after {ROUNDS} rounds. If you override update, call "
            "super().update(server) or set server.weights."
        )

    def tiny_clients(self) -> str | None:
        DryRun(self._prepare(sizes=(1, 2, 1, 3))).run_until().outcome()
        return None

    def batch_norm(self) -> str | None:
        try:
            if not (prepared := self._prepare()).job.network.layout.select("batchnorm"):
                prepared = self._prepare({"model": {"name": "mlp", "hidden": [16], "norm": "batch"}})
            job, weights = prepared.job, DryRun(prepared).run_until().state.broadcast.weights
        except InputError as error:
            raise SkippedError(f"it does not take an MLP with BatchNorm: {error}") from error
        for name in set(job.network.layout.buffers("batchnorm")) & weights.keys():
            scale = name.rpartition(".")[0] + ".weight"
            if weights[name].dtype != job.initial[name].dtype or (
                "_var" in name and (weights[name] < 0).any()
            ):
                return f"{name} is treated as a weight. Step only server.parameters, and average the rest."
            is_trained = scale in weights and not weights[scale].equal(job.initial[scale])
            if is_trained and name.endswith("running_mean") and weights[name].equal(job.initial[name]):
                return f"the layer of {name} trains, but the server never takes the clients' statistics."
        return None

    def options(self) -> str | None:
        methods: dict[str, Method] = {"algorithm": self._experiment.algorithm}
        methods |= {f"personalize.{n}": method for n, method in enumerate(self._experiment.personalize)}
        options = {f"{key}.{name}": values for key, m in methods.items() for name, values in _alternatives(m)}
        if not options:
            raise SkippedError("no method of your own has a numeric option, a switch or a choice")
        unused = [key for key, values in options.items() if not any(map(partial(self._matters, key), values))]
        if not unused:
            return None
        return (
            f"{', '.join(unused)} changed nothing in {ROUNDS} rounds. Is it never read? Or does a penalty's "
            "anchor alias the live weights? client.model's tensors do; client.weights is a snapshot."
        )

    def _matters(self, key: str, value: Any) -> bool:
        with suppress(InputError):
            try:
                return difference(self._on_loop, self._outcome(_LOOP | {key: value})) is not None
            except DivergenceError:
                return True
        return False

    def reduces_to(self, other: str, when: Mapping[str, Any]) -> str | None:
        ours, label = DryRun(self._prepare(_LOOP | dict(when))).run_until(), None
        changes: dict[str, Any] = {"algorithm": other}
        if other in PERSONALIZERS.entries and ours.job.personalizations:
            label, stage = list(ours.job.personalizations.items())[-1]
            common = {name: getattr(stage.method, name) for name in Personalizer.model_fields}
            changes = {"personalize": common | {"name": other, "label": label}}
        kept = {key: value for key, value in when.items() if key.partition(".")[0] not in changes}
        theirs = DryRun(self._prepare(_LOOP | kept | changes)).run_until()
        expected = theirs.models(label)
        found = {name: tensor for name, tensor in ours.models(label).items() if name in expected}
        name = difference(found, expected, 1e-4)
        if name is None:
            return None
        if name not in found or found[name].shape != expected[name].shape:
            return f"{other} has the tensor {name}, but your method removes or replaces it."
        gap = (found[name].double() - expected[name].double()).abs().max()
        return f"{name} is not that of {other}: an entry differs by {gap:.2g}."

    def on_ray(self) -> str | None:
        if self._experiment.runtime.backend == "local":
            raise SkippedError("runtime.backend is local")
        expected, prepared = DryRun(self._prepare()).run_until(), self._prepare({"runtime.actors": 1})
        with tempfile.TemporaryDirectory() as path, open_backend(prepared) as backend:
            begin_run(folder := RunFolder(Path(path)), prepared)
            list(backend.run(prepared, folder))
            is_same = folder.read_summary().fingerprint == expected.state.fingerprint()
        return None if is_same else f"the fingerprint differs on Ray's actors. {_KEEP}"


@torch.no_grad()
def draws_random_numbers(job: Job) -> bool:
    """Whether the model does, in training."""
    with seeded_torch(0):
        before = global_states()
        job.network.module.train()(job.federation.samples(job.federation.train.numbers[:4])[0])
        return global_states() != before


def _updates(dry_run: DryRun, cohort: tuple[int, ...]) -> Tensors:
    """What each client uploads and keeps in the next round, and each personalizer's models."""
    job, state, parts = dry_run.job, dry_run.state, {}

    def note(title: str, client: EngineClient) -> None:
        uploads = flatten({key: upload.tensors for key, upload in client.uploads.items()})
        parts[f"{title} on client {client.index}"] = client.weights | client.to_save() | uploads

    def task(worker: Worker, broadcast: Broadcast) -> None:
        context = worker.context(broadcast, state.round + 1, job.training)
        clients = worker.clients(context, cohort, state.saved_by(cohort))
        worker.run(job.algorithm.train, context, clients, partial(note, "training"))
        for number, label in enumerate(job.personalizations):
            [made] = personalize(worker, broadcast, [cohort], state.saved_by(cohort), label)
            for model in made.models:
                with made.deployed(model):
                    note(f"personalizer {number + 1}", model.client)

    with repeatable(job):
        list(dry_run.map([task], state.broadcast))
    return flatten(parts)


def _alternatives(method: Method) -> Iterator[tuple[str, list[Any]]]:
    """Other values for each option that the user's classes declare."""
    own = {
        name
        for kind in type(method).__mro__
        if is_users(kind)
        for name in vars(kind).get("__annotations__", ())
    }
    for name, field in type(method).model_fields.items():
        if name not in own:
            continue
        if get_origin(field.annotation) is Literal:
            yield name, [choice for choice in get_args(field.annotation) if choice != getattr(method, name)]
        elif isinstance(value := getattr(method, name), bool):
            yield name, [not value]
        elif isinstance(value, int):
            yield name, [value + 1, value // 2, 1, 0]
        elif isinstance(value, float):
            yield name, [value / 2 or 0.5, 10 * value, 1.0, 1e-3, 0.0]


def difference(ours: Tensors, theirs: Tensors, tolerance: float = 0) -> str | None:
    """The first tensor that differs: by a bit, or by more than a share of its length."""
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
            return name
        if tolerance:
            gap = (ours[name].double() - theirs[name].double()).norm()
            if gap > tolerance * (theirs[name].double().norm() + 0.1):
                return name
        elif digest({"": ours[name]}) != digest({"": theirs[name]}):
            return name
    return None

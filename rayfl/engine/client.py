"""The `Client` that methods receive. It plans each fit, and leaves the running of it to an engine."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rayfl.core.client import AfterStep, Client, Correction, Loss, Output, Step
from rayfl.core.errors import InputError
from rayfl.core.pure_loss import DRAWN, PureLoss
from rayfl.core.randomness import seed_of, seed_torch
from rayfl.core.tensors import State, Tensors, as_tensor, copied, flatten, unflatten
from rayfl.core.training import Training
from rayfl.core.uploads import Totals, Upload, UploadKind
from rayfl.data.dataset import Array
from rayfl.engine.batching import Batch, in_order, keyed_epoch, model_seed
from rayfl.engine.contract import Fit, Submit
from rayfl.engine.engine import Engine
from rayfl.engine.held_weights import HeldWeights
from rayfl.engine.passes import gradient_of, mean_loss_of, outputs_of
from rayfl.models.network import TRAINING, Mode, Network


class RoundObserver(Protocol):
    """Measures something about a round. It changes nothing, and the algorithm never sees what it finds."""

    def observe_fit(self, client: Client, trained: tuple[str, ...]) -> dict[str, Upload]:
        """Called before each of a client's fits, until it gives something. Its uploads cost no bytes."""

    def round_columns(self, totals: Totals) -> dict[str, float]:
        """Columns for rounds.parquet, from the sums of those uploads."""


@dataclass(frozen=True)
class RoundContext:
    """What all the clients of one round, or of one personalization, start from."""

    seed: int
    round: int
    rounds: int
    training: Training
    weights: Tensors  # the server's, and the initial values of the private ones
    private: frozenset[str]
    broadcast: State
    keeps_epochs: bool = False  # whether clients note their weights after every epoch
    observers: Sequence[RoundObserver] = ()
    stragglers: Mapping[int, float] = field(default_factory=dict)  # the share of its steps that each takes
    step_limit: int | None = None  # of each fit


class EngineClient(Client):
    def __init__(
        self, engine: Engine, context: RoundContext, index: int, rows: Array, saved: Tensors
    ) -> None:
        """`saved` is what `to_save` gave the last time, or nothing."""
        kept = unflatten(saved)
        self.index = index
        self.round = context.round
        self.rounds = context.rounds
        self.clients = engine.federation.clients
        self.samples = len(rows)
        self.steps = 0
        self.training = context.training
        self.layout = engine.network.layout
        self.device = engine.device
        self.state = unflatten(kept.get("state", {}))
        self.received = unflatten(flatten(context.broadcast))  # its own dicts around the shared tensors
        self.uploads: dict[str, Upload] = {}
        self.loss_sum = 0.0
        self.samples_seen = 0
        self.hits, self.predicted = 0.0, 0  # as in `Fitted`
        self.has_own_loss = False  # whether any fit has minimized something other than the task's loss
        self.log = {}
        self.epoch_weights: list[Tensors] = []
        self.observations: dict[str, Upload] = {}

        self._context = context
        self._waiting_observers = list(context.observers)
        self._engine = engine
        self._key = (context.seed, context.round, index)
        self._rows = rows
        self._private = context.private
        self._held = HeldWeights(context.weights | kept.get("weights", {}))
        self._given: Tensors = {}  # what `load` was given last, whose memory is the method's
        self._in_module = False  # whether the method holds `model`, which then has the true weights
        self._is_fitting = False
        self._epochs: Counter[str] = Counter()  # taken from each stream

    def begin(self, submit: Submit) -> None:
        self._submit = submit
        seed_torch(seed_of(*self._key, "global"))

    def finish(self) -> None:
        """Take the weights out of the module, which the next client will use."""
        self._take_from_module()
        self._in_module = False

    def release(self) -> None:
        """Free its tensors, for the next client to reuse their memory."""
        self._held, self.uploads, self._given = HeldWeights({}), {}, {}

    def to_save(self) -> Tensors:
        private = self._held.read(name for name in self._held.like if name in self._private)
        return flatten({"weights": private, "state": flatten(self.state)})

    def logged(self) -> dict[str, float]:
        try:
            return {str(name): float(value) for name, value in self.log.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"client.log takes one number for each name: {error}") from error

    @property
    def mean_samples(self) -> float:
        return len(self._engine.federation.train.numbers) / self.clients

    @property
    def class_counts(self) -> Tensor:
        federation = self._engine.federation
        if not federation.classes:
            raise InputError("the method counts each client's classes, but the data has none")
        counts = np.bincount(federation.y[self._rows], minlength=len(federation.classes))
        return torch.tensor(counts, dtype=torch.float32, device=self._engine.device)

    @property
    def weights(self) -> Tensors:
        self._take_from_module()
        return self._held.read()

    @property
    def shared(self) -> Tensors:
        return {name: tensor for name, tensor in self.weights.items() if name not in self._private}

    def load(self, weights: Tensors) -> None:
        self._refuse_inside_fit()
        like = self._held.like
        for name, tensor in weights.items():
            if name not in like:
                raise KeyError(f"the model has no unfrozen tensor {name!r}")
            if tensor.shape != like[name].shape:
                raise ValueError(f"{name} has shape {tuple(like[name].shape)}, not {tuple(tensor.shape)}")
        if weights:
            self._given |= {name: tensor.detach().to(like[name]) for name, tensor in weights.items()}
            self._set(HeldWeights(self.weights | {name: self._given[name] for name in weights}))

    def fit(
        self,
        *groups: str,
        loss: Loss | None = None,
        correction: Correction | None = None,
        after_step: AfterStep | None = None,
        mask: Tensors | None = None,
        rates: Mapping[str, float] | None = None,
        update_statistics: bool | None = None,
        train_mode: bool | None = None,
        subset: Tensor | None = None,
        sample_weights: Tensor | None = None,
        stream: str = "train",
        **settings: object,
    ) -> float:
        self._refuse_inside_fit()
        training = self.training.replace(**settings)
        trained = self.layout.parameters(*groups)
        if not trained:
            raise InputError(f"the model has no parameter to train in {' or '.join(groups)}")
        if mask and (unknown := mask.keys() - self._held.like.keys()):
            raise KeyError(f"the mask names {min(unknown)!r}, which the model does not train")
        rows = self._rows if subset is None else self._rows[subset.cpu().numpy()]
        epochs = (self._epoch(rows, stream, training.batch_size) for _ in range(training.epochs))
        batches = self._done_in_time([batch for one in epochs for batch in one])
        if not batches:
            return math.nan
        if sample_weights is not None:
            if loss is not None or sample_weights.shape != (self.samples,):
                raise ValueError("sample_weights needs one number for each sample, and the task's own loss")
            loss = _weighted_loss(sample_weights, self._rows, batches, training.batch_size)
        if len(batches[0].rows) == 1:
            update_statistics = False  # one sample has no batch statistics: use the running ones
        body, head = (not self.layout.groups[part].isdisjoint(trained) for part in ("body", "head"))
        mode = Mode(body or not groups, head or not groups, update_statistics)
        if train_mode is not None:
            mode = Mode(train_mode, train_mode, update_statistics)
        seed = model_seed(self._key, stream, self._epochs[stream] - training.epochs)

        factors = {name: rate for group, rate in (rates or {}).items() for name in self.layout.select(group)}
        epoch_steps = max(len(batches) // training.epochs, 1)
        snapshots = (
            range(epoch_steps, len(batches) + 1, epoch_steps) if self._context.keeps_epochs else range(0)
        )
        self._observe(trained)

        start = self.weights
        fit = Fit(
            weights=start,
            trained=trained,
            mode=mode,
            training=training,
            batches=batches,
            seed=seed,
            loss=loss,
            correction=correction,
            mask=mask,
            rates=factors,
            snapshots=snapshots,
            after_step=after_step,
            holds_module=self._in_module,
            round=self.round,
        )
        self._is_fitting = True
        try:
            fitted = self._submit(fit)
        finally:
            self._is_fitting = False
        seed_torch(seed_of(seed, "global"))  # other clients may have drawn from it meanwhile
        self.epoch_weights += [start | snapshot for snapshot in fitted.snapshots]
        self._set(HeldWeights(start | fitted.weights, fitted.stacks, fitted.position))
        self.steps += len(batches)
        self.loss_sum += fitted.loss_sum
        self.hits += fitted.hits
        self.predicted += fitted.predicted
        self.has_own_loss |= loss is not None or training.flooding is not None
        seen = sum(len(batch.rows) for batch in batches)
        self.samples_seen += seen
        return fitted.loss_sum / seen

    def outputs(self) -> tuple[Output, Tensor]:
        self._refuse_inside_fit()
        if not self._in_module:
            return self._engine.outputs(self.weights, self._rows)
        with self._loaded() as network:
            return outputs_of(network, self._engine.samples, self._rows)

    def loss(self) -> float:
        with self._loaded() as network:
            return mean_loss_of(network, self._engine.samples, self._rows)

    def gradient(self, *groups: str) -> Tensors:
        with self._loaded() as network:
            return gradient_of(network, self.layout.parameters(*groups), self._engine.samples, self._rows)

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(seed_of(*self._key, "method", purpose))

    def send_weights(self, *groups: str, weight: float) -> None:
        self._take_from_module()
        names = (name for name in self.layout.select(*groups) if name not in self._private)
        self._post("weights", self._held.upload(names, float(weight)))

    def send_mean(self, key: str, tensors: Tensors, weight: float | Tensors = 1.0) -> None:
        self._send(key, "mean", tensors, weight)

    def send_sum(self, key: str, tensors: Tensors) -> None:
        self._send(key, "sum", tensors)

    def send_each(self, key: str, tensors: Tensors) -> None:
        self._send(key, "each", tensors)

    @property
    def model(self) -> nn.Module:
        self._refuse_inside_fit()
        if not self._in_module:
            self._in_module = True
            self._set(self._held)
        return self._engine.network.module

    def batches(self, stream: str = "train", *, plain: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        size = self.training.batch_size
        rows = self._rows
        batches = in_order(rows, size) if plain else self._done_in_time(self._epoch(rows, stream, size))
        yield from map(self._engine.samples, self._engine.planned(batches))

    def _observe(self, trained: tuple[str, ...]) -> None:
        for observer in list(self._waiting_observers):
            if found := observer.observe_fit(self, trained):
                self.observations |= found
                self._waiting_observers.remove(observer)

    def _refuse_inside_fit(self) -> None:
        if self._is_fitting:
            raise RuntimeError(
                "inside fit the engine holds the model: a loss reaches it through step.forward and "
                "step.weights. Call the client's other methods before or after the fit."
            )

    @contextmanager
    def _loaded(self) -> Iterator[Network]:
        self._refuse_inside_fit()
        self._engine.network.load(self.weights)
        yield self._engine.network
        self._set(self._held)

    def _take_from_module(self) -> None:
        if self._in_module and not self._is_fitting:
            self._held = HeldWeights(self._engine.network.read())

    def _set(self, held: HeldWeights) -> None:
        self._held = held
        if self._in_module:
            network = self._engine.network
            network.load(held.read())
            network.set_trained(self.layout.parameters())
            network.set_mode(TRAINING)

    def _epoch(self, rows: Array, stream: str, batch_size: int) -> list[Batch]:
        number = self._epochs[stream]
        self._epochs[stream] += 1
        return keyed_epoch(rows, batch_size, self._engine.federation.draws, self._key, stream, number)

    def _done_in_time(self, batches: list[Batch]) -> list[Batch]:
        steps = math.ceil(round(len(batches) * self._context.stragglers.get(self.index, 1), 9))
        return batches[:steps][: self._context.step_limit]

    def _send(self, key: str, kind: UploadKind, tensors: Tensors, weight: float | Tensors = 1.0) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(
                f'send_{kind} takes a dict of tensors, as in send_{kind}({key!r}, {{"value": tensor}})'
            )
        numbers = {name: as_tensor(value) for name, value in tensors.items() if not isinstance(value, Tensor)}
        tensors = {**tensors, **copied(numbers, self._engine.device)}
        # The method may go on to change its tensors. The weights never change in place, so need no copy.
        own = {name: t if self._held.has(name, t) else t.detach().clone() for name, t in tensors.items()}
        if isinstance(weight, dict):
            weight = {name: weight[name].detach().clone() for name in tensors}
        self._post(key, Upload(kind, own, weight))

    def _post(self, key: str, upload: Upload) -> None:
        if key in self.uploads:
            raise KeyError(f"{key!r} has already been sent in this round")
        if self._given:  # a sum may keep an upload as it is, while the method reuses that memory
            tensors = {n: t.clone() if self._given.get(n) is t else t for n, t in upload.tensors.items()}
            upload = replace(upload, tensors=tensors)
        self.uploads[key] = upload


def _weighted_loss(weights: Tensor, rows: Array, batches: list[Batch], batch_size: int) -> PureLoss:
    """A cohort stacks its clients' draws, so each has the length of the largest possible batch."""
    order, weights = np.argsort(rows), weights.detach().cpu()
    each = (weights[order[np.searchsorted(rows, batch.rows, sorter=order)]] for batch in batches)
    padded = (functional.pad(own, (0, batch_size + 1 - len(own))) for own in each)
    return PureLoss(_loss_with_factors, draw=partial(next, padded))


def _loss_with_factors(step: Step, own: State) -> Tensor:
    return step.task_loss(step.forward().logits, factors=own[DRAWN][: len(step.y)])

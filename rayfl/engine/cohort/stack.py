"""One fit of several clients, on stacked weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rayfl.core.randomness import drawing_from, random_state_after
from rayfl.core.tensors import Role, Tensors
from rayfl.core.uploads import Stack
from rayfl.engine.batching import Batch, padded
from rayfl.engine.cohort.fused import FusedLinear, SelfTrainingLinear
from rayfl.engine.cohort.history import HistoryLinear, history_is_smaller
from rayfl.engine.cohort.hits import Hits
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.losses import CustomLosses
from rayfl.engine.cohort.own_tensors import OwnTensors
from rayfl.engine.cohort.program import Program, are_same, stacked
from rayfl.engine.cohort.pure_losses import PureLosses
from rayfl.engine.cohort.updates import ClientUpdates, StackUpdates, adds_only_data, is_plain_step
from rayfl.engine.contract import Fit, Fitted, Samples
from rayfl.engine.held_weights import PlainStack
from rayfl.engine.optimizer import gradients_of
from rayfl.models.network import EVALUATION, Mode, Network


class StackedFit:
    """The fits must agree in what they train and how, and come in order of falling step count.

    The clients that still have batches are then always the first few, so each step works on a prefix
    of the stacks, and a client that has finished is not touched again.
    """

    def __init__(
        self, network: Network, program: Callable[[Mode], Program], fits: list[Fit], joins_losses: bool
    ) -> None:
        """With `joins_losses`, the task's loss is taken in one call for all the clients and their padding."""
        self._joins_losses = joins_losses
        self._network = network
        self._program = program
        self._fits = fits
        first = fits[0]
        self._device = first.device
        self._on_cpu = self._device.type == "cpu"
        self._steps = [
            [fit.batches[step] for fit in fits if step < len(fit.batches)]
            for step in range(len(first.batches))
        ]
        seeded = [
            torch.Generator(self._device).manual_seed(f.seed + 1) for f in (fits if self._on_cpu else [first])
        ]
        self._generators = seeded if self._on_cpu else seeded * len(fits)
        # A GPU needs few launches, and so takes all that is data for the whole cohort at once.
        is_data = not self._on_cpu and adds_only_data(fits)
        self._own_tensors = OwnTensors.of_fits(fits) if is_data and joins_losses else None
        is_stacked = is_plain_step(fits) or (is_data and (first.loss is None or self._own_tensors))
        self._updates = StackUpdates(fits) if is_stacked else ClientUpdates(fits)
        # For a loss that draws from torch's global generators: their states, as the loop engine seeds them.
        may_draw = not (self._own_tensors or (first.loss is None and joins_losses))
        states = [random_state_after(fit.seed, self._device) for fit in fits if may_draw]
        self._drawing = partial(drawing_from, states, device=self._device)
        self._self_training_layers = {
            name: layer for name in first.trained if (layer := self._self_training(name))
        }
        self._stepped = [name for name in first.trained if name not in self._self_training_layers]
        self._written = (*self._stepped, *network.layout.buffers())
        frozen = {
            name: t for name, t in network.tensors().items() if network.layout.roles[name] is Role.FROZEN
        }
        self._stacks = stacked(frozen, len(fits)) | {name: self._stack(name) for name in first.weights}

    def run(self, samples: Samples, planned: Callable[[list[Batch]], list[Batch]]) -> list[Fitted]:
        fits = self._fits
        loss_sums = torch.zeros(len(fits), device=self._device)
        hits = Hits(len(fits), self._device)
        snapshots: list[list[Tensors]] = [[] for _ in fits]
        active = 0  # how many clients still have batches
        weights: Tensors = {}
        sizes = [[len(batch.rows) for batch in batches] for batches in self._steps]
        counts = torch.tensor([n for row in sizes for n in row], dtype=loss_sums.dtype).to(self._device)
        plan = zip(
            planned(list(map(padded, self._steps))), sizes, counts.split(list(map(len, sizes))), strict=True
        )
        for step, (batch, own_sizes, own_counts) in enumerate(plan, 1):
            if len(own_sizes) != active:
                active = len(own_sizes)
                weights = {
                    n: s[:active].detach().requires_grad_(n in self._stepped) for n, s in self._stacks.items()
                }
            x, y = samples(batch)
            run = Pass(
                weights, own_sizes, self._generators[:active], dict(self._self_training_layers), own_counts
            )
            y = y.unflatten(0, (active, -1))
            losses, batch_logits = self._losses(run, x.unflatten(0, (active, -1)), y)
            if self._network.predicts_classes:
                hits.add(run, y, batch_logits)
            losses = fits[0].training.flooded(losses)
            self._update(losses.sum(), {name: weights[name] for name in self._stepped})
            loss_sums[:active].addcmul_(losses.detach(), own_counts.to(losses.dtype))
            for client, fit in enumerate(fits):
                if step in fit.snapshots:
                    snapshots[client].append(self._snapshot(client))
        if self._own_tensors:
            self._own_tensors.hand_back()
        stacks = self._trained()
        return [
            Fitted(
                self._buffers(client), loss, snapshots[client], stacks, client, right, hits.predicted[client]
            )
            for client, (loss, right) in enumerate(torch.stack([loss_sums, hits.right], 1).tolist())
        ]

    def _self_training(self, name: str) -> SelfTrainingLinear | None:
        """A layer that trains the tensor faster than the optimizer would, or None if there is none."""
        first = self._fits[0]
        starts = [fit.weights[name] for fit in self._fits]
        if first.training.optimizer != "sgd" or first.loss is not None or not is_plain_step(self._fits):
            return None
        if name not in self._program(first.mode).linear_weights:
            return None
        training = first.training.model_copy(update={"lr": first.training.lr * first.rates.get(name, 1)})
        smallest = self._network.survey.smallest_batch
        rows = sum(max(smallest, *(len(batch.rows) for batch in batches)) for batches in self._steps)
        takes_vectors = len(self._network.survey.shapes.get(name.rpartition(".")[0], ())) == 1
        # A history spares a CPU's cache. It takes more launches, and its coefficients come from the host.
        if (
            self._on_cpu
            and takes_vectors
            and are_same(starts)
            and history_is_smaller(starts[0], rows, training)
        ):
            return HistoryLinear(starts[0], len(starts), rows, training)
        return FusedLinear(starts, training)

    def _stack(self, name: str) -> Tensor:
        tensors = [fit.weights[name] for fit in self._fits]
        if name in self._self_training_layers or (name not in self._written and are_same(tensors)):
            return tensors[0].expand(len(tensors), *tensors[0].shape)
        return torch.stack(tensors)

    def _trained(self) -> dict[str, Stack]:
        own = {name: layer.stack for name, layer in self._self_training_layers.items()}
        return own | {name: PlainStack(self._stacks[name]) for name in self._stepped}

    def _buffers(self, client: int) -> Tensors:
        return {name: self._stacks[name][client] for name in self._written[len(self._stepped) :]}

    def _snapshot(self, client: int) -> Tensors:
        weights = {name: stack.member(client) for name, stack in self._trained().items()}
        return {name: tensor.clone() for name, tensor in (weights | self._buffers(client)).items()}

    def _losses(self, run: Pass, x: Tensor, y: Tensor) -> tuple[Tensor, list[tuple[slice, Tensor]]]:
        """Each client's loss, and the logits of those clients whose models ran on their batches."""
        network = self._network
        mode = self._fits[0].mode

        def program(train: bool) -> Program:
            return self._program(mode if train else EVALUATION)

        if self._own_tensors:
            pure = PureLosses(network, program, run)
            return pure.compute(self._own_tensors, x, y), pure.batch_logits
        if functions := [fit.loss for fit in self._fits if fit.loss is not None]:
            custom = CustomLosses(network, program, run)
            return custom.compute(functions, x, y, self._drawing), custom.batch_logits
        logits = self._program(mode)(run, x).logits
        if self._joins_losses:
            each = network.losses(logits.flatten(0, 1), y.flatten(0, 1)).view(y.shape[:2])
            losses = (each * run.shares).sum(1) if run.is_padded else each.mean(1)
        else:
            losses = self._separate_losses(logits, y, run.sizes)
        return losses, [(slice(None), logits)]

    def _separate_losses(self, logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
        """The task sees one client's real samples at a time, and draws from that client's generator."""
        losses = []
        for client, (output, labels, size) in enumerate(zip(logits.unbind(), y, sizes, strict=True)):
            with self._drawing(client):
                # Copies, since a loss may change its arguments in place.
                losses.append(self._network.losses(output[:size].clone(), labels[:size].clone()).mean())
        return torch.stack(losses)

    def _update(self, loss: Tensor, weights: Tensors) -> None:
        outputs = {name: layer.output for name, layer in self._self_training_layers.items()}
        gradients = gradients_of(loss, weights | outputs)
        for name, layer in self._self_training_layers.items():
            if name in gradients:
                layer.step(gradients.pop(name))
        self._updates.step(weights, gradients, self._own_tensors.mask if self._own_tensors else {})

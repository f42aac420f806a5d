"""One fit of several clients, on stacked weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from rayfl.core.tensors import Role, Tensors
from rayfl.core.uploads import Stack
from rayfl.engine.batching import padded
from rayfl.engine.cohort.fused import FusedLinear, SelfTrainingLinear
from rayfl.engine.cohort.history import HistoryLinear, history_is_smaller
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.losses import CustomLosses
from rayfl.engine.cohort.program import Program, stacked
from rayfl.engine.contract import Fit, Fitted, Samples
from rayfl.engine.held_weights import PlainStack
from rayfl.engine.optimizer import Optimizer, gradients_of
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
        self._device = first.weights[first.trained[0]].device
        self._steps = [
            [fit.batches[step] for fit in fits if step < len(fit.batches)]
            for step in range(len(first.batches))
        ]
        self._generators = [torch.Generator(self._device).manual_seed(fit.seed + 1) for fit in fits]
        # For a loss that draws from torch's global generator: its state, as the loop engine would seed it.
        self._random_states = [
            torch.Generator().manual_seed(fit.seed).get_state()
            for fit in fits
            if fit.loss or not joins_losses
        ]
        self._optimizers = [Optimizer(f.training, f.correction, f.rates, f.after_step) for f in fits]
        # Corrections, masks and clipping belong to single clients, who then step one by one.
        self._one_by_one = bool(first.training.max_grad_norm) or any(
            fit.correction or fit.after_step or fit.mask is not None for fit in fits
        )
        self._self_training_layers = {
            name: layer for name in first.trained if (layer := self._self_training(name))
        }
        self._stepped = [name for name in first.trained if name not in self._self_training_layers]
        self._written = (*self._stepped, *network.layout.buffers())
        frozen = {
            name: t for name, t in network.tensors().items() if network.layout.roles[name] is Role.FROZEN
        }
        self._stacks = stacked(frozen, len(fits)) | {name: self._stack(name) for name in first.weights}

    def run(self, samples: Samples) -> list[Fitted]:
        fits = self._fits
        loss_sums = torch.zeros(len(fits), device=self._device)
        snapshots: list[list[Tensors]] = [[] for _ in fits]
        active = 0  # how many clients still have batches
        weights: Tensors = {}
        for step, batches in enumerate(self._steps, 1):
            if len(batches) != active:
                active = len(batches)
                weights = {
                    n: s[:active].detach().requires_grad_(n in self._stepped) for n, s in self._stacks.items()
                }
            sizes = [len(batch.rows) for batch in batches]
            x, y = samples(padded(batches))
            run = Pass(weights, sizes, self._generators[:active], dict(self._self_training_layers))
            losses = fits[0].training.flooded(
                self._losses(run, x.unflatten(0, (active, -1)), y.view(active, -1))
            )
            self._update(losses.sum(), {name: weights[name] for name in self._stepped})
            loss_sums[:active].addcmul_(losses.detach(), losses.new_tensor(sizes))
            for client, fit in enumerate(fits):
                if step in fit.snapshots:
                    snapshots[client].append(self._snapshot(client))
        stacks = self._trained()
        return [
            Fitted(self._buffers(client), loss_sum, snapshots[client], stacks, client)
            for client, loss_sum in enumerate(loss_sums.tolist())
        ]

    def _self_training(self, name: str) -> SelfTrainingLinear | None:
        """A layer that trains the tensor faster than the optimizer would, or None if there is none."""
        first = self._fits[0]
        starts = [fit.weights[name] for fit in self._fits]
        if first.training.optimizer != "sgd" or self._one_by_one or first.loss is not None:
            return None
        if name not in self._program(first.mode).linear_weights:
            return None
        training = first.training.model_copy(update={"lr": first.training.lr * first.rates.get(name, 1)})
        smallest = self._network.survey.smallest_batch
        rows = sum(max(smallest, *(len(batch.rows) for batch in batches)) for batches in self._steps)
        takes_vectors = len(self._network.survey.shapes.get(name.rpartition(".")[0], ())) == 1
        if takes_vectors and _are_same_tensor(starts) and history_is_smaller(starts[0], rows, training):
            return HistoryLinear(starts[0], len(starts), rows, training)
        return FusedLinear(starts, training)

    def _stack(self, name: str) -> Tensor:
        tensors = [fit.weights[name] for fit in self._fits]
        if name in self._self_training_layers or (name not in self._written and _are_same_tensor(tensors)):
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

    def _losses(self, run: Pass, x: Tensor, y: Tensor) -> Tensor:
        network = self._network
        mode = self._fits[0].mode
        if functions := [fit.loss for fit in self._fits if fit.loss is not None]:
            custom = CustomLosses(network, lambda train: self._program(mode if train else EVALUATION), run)
            return custom.compute(functions, x, y, self._random_states)
        logits = self._program(mode)(run, x).logits
        if not self._joins_losses:
            return self._separate_losses(logits, y, run.sizes)
        losses = network.task.losses(logits.flatten(0, 1), y.flatten()).view_as(y)
        return (losses * run.shares).sum(1) if run.is_padded else losses.mean(1)

    def _separate_losses(self, logits: Tensor, y: Tensor, sizes: list[int]) -> Tensor:
        """The task sees one client's real samples at a time, and draws from that client's generator."""
        losses = []
        for client, (output, labels, size) in enumerate(zip(logits.unbind(), y, sizes, strict=True)):
            torch.set_rng_state(self._random_states[client])
            # Copies, since a loss may change its arguments in place.
            losses.append(self._network.task.losses(output[:size].clone(), labels[:size].clone()).mean())
            self._random_states[client] = torch.get_rng_state()
        return torch.stack(losses)

    def _update(self, loss: Tensor, weights: Tensors) -> None:
        outputs = {name: layer.output for name, layer in self._self_training_layers.items()}
        gradients = gradients_of(loss, weights | outputs)
        for name, layer in self._self_training_layers.items():
            if name in gradients:
                layer.step(gradients.pop(name))
        if not self._one_by_one:
            self._optimizers[0].step(weights, gradients)
            return
        weight_slices = {name: stack.detach().unbind() for name, stack in weights.items()}
        gradient_slices = {name: stack.detach().unbind() for name, stack in gradients.items()}
        for client in range(len(next(iter(weights.values())))):
            self._optimizers[client].step(
                {name: slices[client] for name, slices in weight_slices.items()},
                {name: slices[client] for name, slices in gradient_slices.items()},
                self._fits[client].mask,
            )


def _are_same_tensor(tensors: list[Tensor]) -> bool:
    return all(tensor is tensors[0] for tensor in tensors)

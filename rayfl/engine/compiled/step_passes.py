"""The passes of a fit that has Python between them, such as a custom loss."""

from functools import partial
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional

from rayfl.core.client import Output
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State, Tensors
from rayfl.engine.compiled.compiled_part import CompiledPart
from rayfl.engine.compiled.constant_models import ConstantModels
from rayfl.engine.compiled.forward import CompiledForward, Draws
from rayfl.engine.compiled.graph import Graph, Stage
from rayfl.engine.compiled.linear import Linear
from rayfl.engine.compiled.optimizer import CompiledSgd
from rayfl.engine.compiled.replayed_loss import KnownOutput, RecordedSteps, ReplayedLoss
from rayfl.engine.compiled.second_derivatives import in_pytorch
from rayfl.engine.contract import Fit
from rayfl.engine.loop import ModulePasses, StepResult
from rayfl.engine.optimizer import Optimizer
from rayfl.engine.step import Forward, RequestingStep
from rayfl.models.network import EVALUATION, Mode, Network


class _CompiledStep(RequestingStep):
    def task_loss(self, logits: Tensor, y: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
        if self._network.task.plain_loss == "cross_entropy" and y is None and factors is None:
            return functional.cross_entropy(logits, self.y)  # one operation less, forwards and backwards
        return super().task_loss(logits, y, factors)


class CompiledPasses(ModulePasses):
    """Autograd sees the body and the head as one operation each, so the features have a gradient."""

    step_type = _CompiledStep

    def __init__(
        self,
        network: Network,
        fit: Fit,
        part: CompiledPart,
        kernels: CompiledForward,
        constants: ConstantModels,
        recorded: RecordedSteps,
    ) -> None:
        super().__init__(network, fit, "float32")
        self._part, self._kernels, self._constants = part, kernels, constants
        # A recorded call of the kernels would drop the same units in every step.
        has_dropout = any(part.graph(mode).whole.dropouts for mode in (fit.mode, EVALUATION))
        self._replayed = None if has_dropout else ReplayedLoss(fit, self._live, constants, recorded)
        self._numbers = count()
        self._tail = part.tail and ModulePasses(part.tail, fit, "float32")
        self._draws = Draws(fit.seed, 0)
        self._forms = {name: (tensor.shape, tensor.dtype) for name, tensor in self._live.items()}

    def optimizer(self) -> Optimizer:
        is_usual = all(
            self._live[n].dtype == torch.float32 and self._live[n].is_contiguous() for n in self._fit.trained
        )
        return (
            CompiledSgd(self._fit)
            if is_usual and self._fit.training.optimizer == "sgd"
            else super().optimizer()
        )

    def step(self, x: Tensor, y: Tensor, trained: Tensors) -> StepResult:
        number, loss = next(self._numbers), self._fit.loss

        def take(x: Tensor, y: Tensor, own: State, known_output: KnownOutput) -> StepResult:
            assert isinstance(loss, PureLoss)
            self._known_output = known_output
            return self._step_with(lambda step: loss.function(step, own), x, y, trained)

        if self._replayed and self._replayed.suits(x):
            return self._replayed.step(x, y, number, take)
        self._known_output = partial(self._constants.known_output, step=number)
        return super().step(x, y, trained)

    def logits(self, x: Tensor) -> Tensor:
        mode = self._fit.mode
        stage = self._part.graph(mode).whole
        result = self._tracked(mode, stage, x, *self._begin_pass(stage, {}))
        return self._tail.logits(result) if self._tail else result

    def forward(self, request: Forward) -> Output:
        mode = self._fit.mode if request.train else EVALUATION
        graph, x = self._part.graph(mode), request.x
        if not self._suits(graph, request):
            return super().forward(request)
        is_scoring = request.is_batch and not (request.train or request.tracked)
        if is_scoring and (known := self._known_output(request.weights)):
            return known
        weights, draws = self._begin_pass(graph.whole, request.weights)
        if request.tracked and graph.parts:
            features = self._tracked(mode, graph.parts[0], x, weights, draws)
            output = Output(self._tracked(mode, graph.parts[1], features, weights, draws), features)
        else:
            wanted = graph.whole.last, graph.features
            output = Output(*self._kernels.on_batch(graph.whole, wanted, weights, x, draws))
        if not (self._tail and self._part.tail):
            return output
        given = {
            name: tensor for name, tensor in request.weights.items() if name in self._part.tail.layout.roles
        }
        return self._tail.forward(request._replace(x=output.logits, weights=given))

    def _suits(self, graph: Graph, request: Forward) -> bool:
        """Whether the request is for the shapes and types that the kernels were given."""
        x, forms = request.x, self._forms
        if x.shape[1:] != graph.whole.first.shape or x.dtype != torch.float32 or not x.shape[0]:
            return False
        is_alike = [(t.shape, t.dtype) for t in request.weights.values()] == [
            forms[n] for n in request.weights
        ]
        return is_alike and bool(graph.parts or not request.tracked)

    def _begin_pass(self, stage: Stage, given: Tensors) -> tuple[Tensors, Draws]:
        """The tensors for a pass, in which stand-ins for running statistics are copies; and its draws."""
        weights = self._live | given | {name: given[name].clone() for name in stage.updated if name in given}
        for name in stage.counters:
            weights[name] += 1
        draws = self._draws
        if stage.dropouts:
            self._draws = Draws(draws.seed, draws.number + 1)
        return weights, draws

    def _tracked(self, mode: Mode, stage: Stage, x: Tensor, weights: Tensors, draws: Draws) -> Tensor:
        if len(stage.nodes) == 2 and isinstance(layer := stage.last.layer, Linear):
            # For the one small product of most heads, the way from autograd to the kernels takes longer.
            return functional.linear(x, weights[layer.weight], weights[layer.bias] if layer.bias else None)
        again = partial(in_pytorch, self._part, self._kernels, mode, weights, draws)
        return self._kernels.tracked(stage, weights, x, draws, again)

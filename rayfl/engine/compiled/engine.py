"""The compiled engine. What has no compiled form, it leaves to the loop engine that it extends."""

from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from rayfl.core.client import Output
from rayfl.core.errors import RunError
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.engine.compiled.forward import Draws, Forward
from rayfl.engine.compiled.graph import Graph, Stage, graph_of
from rayfl.engine.compiled.plain_fit import PlainFits, has_compiled_loss, is_plain
from rayfl.engine.compiled.sources import Converted, Source, Stored, stored_source
from rayfl.engine.contract import Fit, Fitted, Samples
from rayfl.engine.loop import LoopEngine, ModulePasses
from rayfl.engine.precision import Precision
from rayfl.engine.step import Forward as ForwardRequest
from rayfl.models.network import EVALUATION, Mode, Network


class CompiledEngine(LoopEngine):
    def __init__(
        self, network: Network, federation: Federation, device: torch.device, precision: Precision = "float32"
    ) -> None:
        super().__init__(network, federation, device, precision)
        self._shape = tuple(federation.x.shape[1:])
        self._live = network.tensors()
        self._classes = network.survey.output_shape[0] if self._has_compiled_loss else 0
        self._plain_fits = PlainFits(network.task, self._live)
        self.graph = cache(partial(graph_of, network, shape=self._shape))
        self.forward = Forward(self._live)

    @cached_property
    def _has_compiled_loss(self) -> bool:
        return has_compiled_loss(self.network.task) and len(self.network.survey.output_shape) == 1

    @cached_property
    def _unaugmented(self) -> Source:
        return stored_source(self.federation, self._classes) or self._converted(self.samples)

    def logits(self, rows: Array) -> tuple[Tensor, Tensor]:
        stage = self.graph(EVALUATION).whole
        if not stage.is_fixed:  # the batches matter, so they stay those of the other engines
            return super().logits(rows)
        [logits] = self.forward.on_rows(stage, (stage.last,), self._live, self._unaugmented, rows)
        return logits, torch.from_numpy(self.federation.y[rows])

    def outputs(self, weights: Tensors, rows: Array) -> tuple[Output, Tensor]:
        graph = self.graph(EVALUATION)
        if not graph.whole.is_fixed:
            return super().outputs(weights, rows)
        wanted = graph.whole.last, graph.features
        found = self.forward.on_rows(graph.whole, wanted, self._live | weights, self._unaugmented, rows)
        return Output(*found), torch.from_numpy(self.federation.y[rows])

    def fit(self, fits: list[Fit]) -> list[Fitted]:
        [fit] = fits
        if not self._is_plain(self.network, fit):
            return super().fit(fits)
        graph = self.graph(fit.mode)
        if self.federation.draws:
            return self.train(self.network, self.samples, fits)
        if graph.parts and fit.training.epochs > 1 and graph.parts[0].is_frozen_in(fit.trained):
            return [self._fit_head(*graph.parts, fit)]
        return [self._plain_fits.run(graph.whole, self._unaugmented, fit)]

    def _fit_head(self, body: Stage, head: Stage, fit: Fit) -> Fitted:
        """The body would give the same features in every epoch, so it runs once."""
        rows = np.unique(np.concatenate([batch.rows for batch in fit.batches]))
        [features] = self.forward.on_rows(
            body, (body.last,), self._live | fit.weights, self._unaugmented, rows
        )
        batches = [Batch(np.searchsorted(rows, batch.rows), None) for batch in fit.batches]
        source = Stored(features.numpy(), self.federation.y[rows], self._classes)
        return self._plain_fits.run(head, source, replace(fit, batches=batches))

    def _train(self, network: Network, samples: Samples, fit: Fit) -> Fitted:
        if self._is_plain(network, fit):
            return self._plain_fits.run(self.graph(fit.mode).whole, self._converted(samples), fit)
        return super()._train(network, samples, fit)

    def _passes(self, network: Network, fit: Fit) -> ModulePasses:
        if network is not self.network or fit.holds_module:
            return super()._passes(network, fit)
        return _CompiledPasses(self, fit)

    def _is_plain(self, network: Network, fit: Fit) -> bool:
        return network is self.network and self._has_compiled_loss and not fit.holds_module and is_plain(fit)

    def _converted(self, samples: Samples) -> Source:
        return Converted(samples, self._shape, self._classes)


class _CompiledPasses(ModulePasses):
    """For a fit with Python between its passes. Autograd sees the body and the head as one operation each."""

    def __init__(self, engine: CompiledEngine, fit: Fit) -> None:
        super().__init__(engine.network, fit, engine.precision)
        self._engine = engine
        self._draws = Draws(fit.seed, 0)

    def _logits(self, x: Tensor) -> Tensor:
        stage, mode = self._engine.graph(self._fit.mode).whole, self._fit.mode
        weights, draws = self._begin_pass(stage, {})
        return self._engine.forward.tracked(stage, weights, x, draws, partial(self._in_pytorch, mode))

    def _forward(self, request: ForwardRequest) -> Output:
        mode = self._fit.mode if request.train else EVALUATION
        graph, forward, x = self._engine.graph(mode), self._engine.forward, request.x
        if not self._suits(graph, request):
            return super()._forward(request)
        weights, draws = self._begin_pass(graph.whole, request.weights)
        if not (request.tracked and graph.parts):
            return Output(
                *forward.on_batch(graph.whole, (graph.whole.last, graph.features), weights, x, draws)
            )
        body, head = graph.parts
        features = forward.tracked(body, weights, x, draws, partial(self._in_pytorch, mode))
        return Output(
            forward.tracked(head, weights, features, draws, partial(self._in_pytorch, mode)), features
        )

    def _suits(self, graph: Graph, request: ForwardRequest) -> bool:
        """Whether the request is for the shapes and types that the kernels were given."""
        x, live = request.x, self._live
        if x.shape[1:] != graph.whole.first.shape or x.dtype != torch.float32 or not len(x):
            return False
        is_alike = all(
            (t.shape, t.dtype) == (live[n].shape, live[n].dtype) for n, t in request.weights.items()
        )
        return is_alike and bool(graph.parts or not request.tracked)

    def _begin_pass(self, stage: Stage, given: Tensors) -> tuple[Tensors, Draws]:
        """The tensors for a pass, in which stand-ins for running statistics are copies; and its draws."""
        weights = self._live | given | {name: given[name].clone() for name in stage.updated if name in given}
        for name in stage.counters:
            weights[name] += 1
        draws = self._draws
        if stage.has_dropout:
            self._draws = Draws(draws.seed, draws.number + 1)
        return weights, draws

    def _in_pytorch(self, mode: Mode, stage: Stage, x: Tensor, weights: Tensors) -> Tensor:
        """A stage's result once more, from the module. The kernels have no second derivatives."""
        if stage.has_dropout:
            raise RunError(
                "the method takes a second derivative through dropout, which the compiled engine cannot. "
                "Set engine: loop."
            )
        network, graph = self._network, self._engine.graph(mode)
        weights = weights | {
            name: weights.get(name, self._live[name]).clone() for name in network.layout.buffers()
        }
        network.set_mode(mode)
        try:
            if stage.first is graph.whole.first:
                logits, features = network.forward(x, weights)
                return logits if stage.last is graph.whole.last else features
            head = network.module.get_submodule(network.head)
            with head.register_forward_pre_hook(lambda _, inputs: (x, *inputs[1:])):
                return network.logits(x.new_zeros(len(x), *graph.whole.first.shape), weights)
        finally:
            network.set_mode(self._fit.mode)

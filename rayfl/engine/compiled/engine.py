"""The compiled engine. What has no compiled form, it leaves to the loop engine that it extends."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rayfl.core.client import Output
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.engine.compiled.compiled_part import compiled_part
from rayfl.engine.compiled.constant_models import ConstantModels
from rayfl.engine.compiled.formula_plans import FormulaPlans
from rayfl.engine.compiled.forward import CompiledForward
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.plain_fit import PlainFits, has_compiled_loss, is_plain
from rayfl.engine.compiled.repeated_fit import RepeatedFit
from rayfl.engine.compiled.replayed_loss import RecordedSteps
from rayfl.engine.compiled.sources import Converted, SampleSource, Stored, stored_source
from rayfl.engine.compiled.step_passes import CompiledPasses
from rayfl.engine.contract import Fit, Fitted, Samples
from rayfl.engine.loop import LoopEngine, ModulePasses
from rayfl.engine.passes import logits_of, outputs_of
from rayfl.engine.precision import Precision
from rayfl.models.network import EVALUATION, Network


class CompiledEngine(LoopEngine):
    def __init__(
        self, network: Network, federation: Federation, device: torch.device, precision: Precision = "float32"
    ) -> None:
        super().__init__(network, federation, device, precision)
        self._shape, self._live = tuple(federation.x.shape[1:]), network.tensors()
        self.part = compiled_part(network, self._shape)
        self.kernels = CompiledForward(self._live)
        self._plain_fits = PlainFits(network)
        self._formula_plans = FormulaPlans(
            {name: self._live[name].numel() for name in network.layout.select()}
        )
        self._recorded_steps: RecordedSteps = {}
        outputs = network.survey.output_shape
        self._has_compiled_loss = has_compiled_loss(network.task) and len(outputs) == 1 and not self.part.tail
        self._classes = outputs[0] if self._has_compiled_loss else 0

    @cached_property
    def _unaugmented(self) -> SampleSource:
        return stored_source(self.federation, self._classes) or self._converted(self.samples)

    def logits(self, rows: Array) -> tuple[Tensor, Tensor]:
        stage = self.part.graph(EVALUATION).whole
        # Where the batches matter, or the task condenses each one, they stay those of the other engines.
        if not stage.is_fixed or self.network.task.is_per_position:
            return super().logits(rows)
        x, y = self._results(stage, self.network.tensors(), rows)
        if self.part.tail:
            return logits_of(self.part.tail, lambda batch: (x[batch.rows], y[batch.rows]), np.arange(len(x)))
        return x, y

    def outputs(self, weights: Tensors, rows: Array) -> tuple[Output, Tensor]:
        graph, tail = self.part.graph(EVALUATION), self.part.tail
        if not (graph.whole.is_fixed and len(rows)):
            return super().outputs(weights, rows)
        if tail:
            self.network.load(weights)
            x, y = self._results(graph.whole, weights, rows)
            return outputs_of(tail, lambda batch: (x[batch.rows], y[batch.rows]), np.arange(len(x)))
        wanted = graph.whole.last, graph.features
        found = self.kernels.on_rows(graph.whole, wanted, self._live | weights, self._unaugmented, rows)
        return Output(*found), torch.from_numpy(self.federation.y[rows])

    def inputs_of(self, submodule: str, weights: Tensors, rows: Array) -> tuple[Tensor, Tensor]:
        stage = self.part.graph(EVALUATION).whole
        if self.part.tail and submodule == self.part.network.head and stage.is_fixed:
            self.network.load(weights)
            return self._results(stage, weights, rows)
        return super().inputs_of(submodule, weights, rows)

    def fit(self, fits: list[Fit]) -> list[Fitted]:
        [fit] = fits
        if not self._is_plain(self.network, fit) or self.federation.draws:
            return super().fit(fits)
        graph = self.part.graph(fit.mode)
        if graph.parts and fit.training.epochs > 1 and graph.parts[0].is_frozen_in(fit.trained):
            return [self._fit_head(*graph.parts, fit)]
        return [self._plain_fits.run(graph.whole, self._unaugmented, fit)]

    def repeated(self, fit: Fit) -> RepeatedFit | None:
        graph = self.part.graph(fit.mode)
        writes_only_its_steps = set(fit.trained) == fit.weights.keys() <= set(graph.whole.parameters)
        has_frozen_body = graph.parts and graph.parts[0].is_frozen_in(fit.trained)
        source = self._unaugmented
        if (
            self._is_plain(self.network, fit)
            and writes_only_its_steps
            and isinstance(source, Stored)
            and not self.federation.draws
            and not has_frozen_body
        ):
            return RepeatedFit(self._plain_fits, self._formula_plans, graph.whole, source, fit)
        return None

    def _fit_head(self, body: Stage, head: Stage, fit: Fit) -> Fitted:
        """The body would give the same features in every epoch, so it runs once."""
        rows = np.unique(np.concatenate([batch.rows for batch in fit.batches]))
        features, y = self._results(body, fit.weights, rows)
        batches = [Batch(np.searchsorted(rows, batch.rows), None) for batch in fit.batches]
        source = Stored(features.numpy(), y.numpy(), self._classes)
        return self._plain_fits.run(head, source, replace(fit, batches=batches))

    def _results(self, stage: Stage, weights: Tensors, rows: Array) -> tuple[Tensor, Tensor]:
        """And the labels. `weights` stand in for those that the network holds."""
        [results] = self.kernels.on_rows(stage, (stage.last,), self._live | weights, self._unaugmented, rows)
        return results, torch.from_numpy(self.federation.y[rows])

    def _train(self, network: Network, samples: Samples, fit: Fit) -> Fitted:
        if self._is_plain(network, fit):
            return self._plain_fits.run(self.part.graph(fit.mode).whole, self._converted(samples), fit)
        return super()._train(network, samples, fit)

    def _inputs(self, samples: Samples, batches: list[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        return self._converted(samples).each(batches)

    def passes(self, network: Network, fit: Fit) -> ModulePasses:
        if network is not self.network or fit.holds_module:
            return super().passes(network, fit)
        varies = self.part.tail or self.federation.draws or not self.part.graph(EVALUATION).whole.is_fixed
        constants = ConstantModels(fit, None if varies else lambda *given: self.outputs(*given)[0])
        return CompiledPasses(network, fit, self.part, self.kernels, constants, self._recorded_steps)

    def _is_plain(self, network: Network, fit: Fit) -> bool:
        return network is self.network and self._has_compiled_loss and not fit.holds_module and is_plain(fit)

    def _converted(self, samples: Samples) -> Converted:
        return Converted(samples, self._shape, self._classes)

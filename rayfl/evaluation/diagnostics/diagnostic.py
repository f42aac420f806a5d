"""The contract of a diagnostic, and the client that it looks at."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import pyarrow as pa
import torch
from torch import Tensor

from rayfl.core.client import Client, Output
from rayfl.core.options import Component
from rayfl.core.tensors import State, Tensors
from rayfl.core.uploads import Totals, Upload
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.engine.engine import Engine
from rayfl.engine.passes import outputs_of
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.model_scores import score_on_panel
from rayfl.evaluation.records import ScoreColumns, ScoreRecord
from rayfl.models.network import Network


@dataclass(frozen=True)
class Subject:
    """One client and its model. The network has `weights` loaded, and must be left so."""

    network: Network
    federation: Federation
    device: torch.device
    seed: int
    panel: Array
    index: int
    state: State
    weights: Tensors
    start: Tensors  # before personalization
    epoch_weights: list[Tensors]  # after each of its epochs, if a diagnostic asks for them
    place: int = 0  # among the scored clients, which is its `index` unless they are a sample
    engine: Engine | None = None  # that scores, unless the module itself must run

    @property
    def splits(self) -> list[str]:
        """The held-out splits that the client has data in."""
        return [split for split in self.federation.held_out if len(self.rows(split))]

    def rows(self, split: str) -> Array:
        return self.federation.splits[split].of(self.index)

    def samples(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.federation.samples(batch.rows, device=self.device)

    def outputs(self, split: str, weights: Tensors | None = None) -> tuple[Output, Tensor]:
        self.network.load(weights or {})
        (logits, features), y = outputs_of(self.network, self.samples, self.rows(split))
        self.network.load(self.weights if weights else {})
        return Output(logits, features.flatten(1)), y

    def scores(self, weights: Tensors | None = None, known: ScoreColumns | None = None) -> ScoreColumns:
        """The client's scores with these weights, as `SPLIT/own`, `SPLIT/loss` and `SPLIT/cross`."""
        self.network.load(weights or {})
        splits = score_on_panel(
            self.network, self.federation, self.index, self.panel, self.device, known or {}, self.engine
        )
        self.network.load(self.weights if weights else {})
        return {name: rows[0] for name, rows in ScoreRecord(splits).to_columns().items()}


class Diagnostic(Component):
    metrics: ClassVar[tuple[str, ...]] = ()  # that it adds to the results
    needs: ClassVar[Literal["classes", "features"] | None] = None  # which a task may lack
    needs_epoch_weights: ClassVar[bool] = False  # whether it reads the subject's `epoch_weights`
    round_metrics: ClassVar[tuple[str, ...]] = ()  # the columns that it measures while clients train

    @property
    def has_curve(self) -> bool:
        """Whether `measure` also runs at every evaluation during the rounds."""
        return False

    def check(self, network: Network) -> None:
        """Raise `InputError` for a model that the diagnostic cannot measure."""

    def measure(self, subject: Subject) -> ScoreColumns:
        """One client's entries. A number under `SPLIT/NAME` becomes a metric: its mean over the clients."""
        return {}

    def observe_fit(self, client: Client, trained: tuple[str, ...]) -> dict[str, Upload]:
        """With `round_metrics`: called before each of a participant's fits, until it gives something."""
        return {}

    def round_columns(self, totals: Totals) -> dict[str, float]:
        """The values of `round_metrics`, from the sums of what `observe_fit` gave."""
        return {}

    def table(
        self, columns: ScoreColumns, scores: dict[str, Scores], federation: Federation
    ) -> pa.Table | None:
        """Rows for diagnostics/NAME.parquet, from what `measure` gave for all the clients."""
        return None


class MetricDiagnostic(Diagnostic):
    """A diagnostic that gives only metrics."""

    curve: bool = False  # whether to take them at every evaluation during the rounds, too

    @property
    def has_curve(self) -> bool:
        return self.curve


Metrics = MetricDiagnostic  # its name in release 1
Sheet = ScoreColumns  # its name in release 1

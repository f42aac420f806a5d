"""The experiment: every setting of a run, typed and with a default."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rayfl.algorithms import ALGORITHMS
from rayfl.algorithms.fedavg import FedAvg
from rayfl.config.combinations import check_combination
from rayfl.config.early_stopping import EarlyStopping
from rayfl.config.limits import check_counts
from rayfl.core.errors import InputError, suggest
from rayfl.core.methods import Algorithm, Personalizer
from rayfl.core.options import Options, one_or_many
from rayfl.core.training import Training
from rayfl.core.user_code import is_reference
from rayfl.data.settings import DataSettings, Normalization
from rayfl.engine.choice import EngineSettings
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic
from rayfl.evaluation.labels import ScoredModel, new_clients_label
from rayfl.evaluation.metrics import METRICS, OWN_METRICS
from rayfl.models import MODELS
from rayfl.models.architecture import Architecture
from rayfl.models.tasks import TASKS, Task
from rayfl.personalize import PERSONALIZERS
from rayfl.simulation.asynchronous import ASYNCHRONIES, Asynchrony
from rayfl.simulation.attacks import ATTACKS, Attack
from rayfl.simulation.clock import SimulatedClock
from rayfl.simulation.compression import COMPRESSORS, Compressor
from rayfl.simulation.conditions import Conditions
from rayfl.simulation.job import OnDivergence
from rayfl.simulation.privacy import Privacy
from rayfl.simulation.robust_rules import AGGREGATION_RULES, AggregationRule, Mean
from rayfl.simulation.sampling_rules import SAMPLING_RULES, PowerOfChoice, SamplingRule


class Evaluation(Options):
    every: NonNegativeInt = 10  # rounds; 0 for only at the end
    clients: int | None = Field(None, ge=2)  # the size of a fixed sample that is scored in place of all
    panel: int = Field(100, ge=2)  # the most clients that a model is scored on, besides its own
    target: float | None = Field(None, gt=0, le=1)  # a pooled score, to count the rounds that it takes
    diagnostics: Annotated[tuple[Annotated[Diagnostic, DIAGNOSTICS.validator()], ...], one_or_many] = ()

    @model_validator(mode="after")
    def _names_each_once(self) -> Self:
        if len({diagnostic.name for diagnostic in self.diagnostics}) < len(self.diagnostics):
            raise InputError("diagnostics lists one of them twice")
        return self

    @property
    def curves(self) -> list[Diagnostic]:
        """The diagnostics that every evaluation takes."""
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.has_curve]

    @property
    def observers(self) -> list[Diagnostic]:
        """The diagnostics that watch the clients train, in the rounds that are evaluated."""
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.round_metrics]

    @property
    def during_rounds(self) -> list[Diagnostic]:
        """Both kinds, in the experiment's order."""
        return [one for one in self.diagnostics if one.has_curve or one.round_metrics]


class Runtime(Options):
    """Where a run executes. Nothing here changes a result on one type of hardware."""

    backend: Literal["ray", "local"] = "ray"
    address: str | None = None
    actors: PositiveInt | None = None
    gpus_per_actor: float | None = Field(None, ge=0, le=1)
    checkpoint_seconds: NonNegativeFloat = 10.0
    timeout_seconds: PositiveFloat = 600.0  # for which a client actor may go without drawing a batch
    state_memory_mb: NonNegativeFloat = 1024.0  # of clients' states in the driver; the rest go to disk
    callbacks: Annotated[tuple[str, ...], one_or_many] = ()

    @field_validator("callbacks")
    @classmethod
    def _are_references(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        for name in given:
            if not is_reference(name):
                raise InputError(f"{name!r} must name a class of yours, as in ./tracking.py:Tracker")
        return given

    @property
    def joins_a_cluster(self) -> bool:
        address = self.address or os.environ.get("RAY_ADDRESS")
        return self.backend == "ray" and address not in (None, "", "local")

    @property
    def state_memory(self) -> float:
        return self.state_memory_mb * 2**20


class Experiment(Options):
    """The contents of an experiment file. docs/experiments.md describes each key."""

    format: Literal[1] = 1
    seed: NonNegativeInt = 0
    data: DataSettings = Field({}, validate_default=True)
    task: Annotated[Task, TASKS.validator()] = Field(None, validate_default=True)
    model: Annotated[Architecture, MODELS.validator("mlp")] = Field("mlp", validate_default=True)
    init: str | None = Field(None, min_length=1)  # a run folder, or a file of weights
    algorithm: Annotated[Algorithm, ALGORITHMS.validator("fedavg")] = Field("fedavg", validate_default=True)
    rounds: NonNegativeInt = 100
    early_stopping: EarlyStopping | None = None
    clients_per_round: PositiveInt | None = None
    participation: float | None = Field(None, gt=0, le=1)
    new_clients: NonNegativeInt = 0
    conditions: Conditions = Conditions()
    sampler: Annotated[SamplingRule, SAMPLING_RULES.validator()] = Field("uniform", validate_default=True)
    privacy: Privacy | None = None
    compression: Annotated[Compressor | None, COMPRESSORS.validator()] = None
    aggregation: Annotated[AggregationRule, AGGREGATION_RULES.validator()] = Field(
        "mean", validate_default=True
    )
    attack: Annotated[Attack | None, ATTACKS.validator()] = None
    clock: SimulatedClock | None = None
    asynchronous: Annotated[Asynchrony | None, ASYNCHRONIES.validator("fedbuff")] = None
    train: Training = Training()
    on_divergence: OnDivergence = "stop"
    eval: Evaluation = Evaluation()
    personalize: Annotated[tuple[Annotated[Personalizer, PERSONALIZERS.validator()], ...], one_or_many] = ()
    engine: EngineSettings = EngineSettings()
    runtime: Runtime = Runtime()
    report: bool = True  # whether to write report.html and its figures

    @model_validator(mode="before")
    @classmethod
    def _empty_sections_take_defaults(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {
                key: value for key, value in given.items() if value is not None or key not in cls.model_fields
            }
        return given

    @field_validator("task", mode="before")
    @classmethod
    def _task_follows_the_data(cls, given: Any, info: ValidationInfo) -> Any:
        usual = info.data["data"].usual_task if "data" in info.data else "classification"
        return {"name": usual, **(given or {})} if given is None or isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        check_counts(self)
        return self

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.model.name == "hf" and self.data.normalize != Normalization():
            raise InputError("data.normalize: the model hf applies its backbone's own. Remove it.")
        if self.clients_per_round is not None and self.participation is not None:
            raise InputError("clients_per_round and participation say the same thing; keep one")
        labels = [model.label for model in self.scored_models]
        if self.new_clients:
            labels += [new_clients_label(label) for label in labels]
        for label in labels:
            if labels.count(label) > 1:
                raise InputError(
                    f"personalize: two results would be called {label!r}. Give one a label of its own, "
                    "as in {name: ft, label: ft_slow}."
                )
        return self

    @model_validator(mode="after")
    def _can_stop_early(self) -> Self:
        if self.early_stopping is None:
            return self
        if not self.eval.every:
            raise InputError("early_stopping judges the rounds that are evaluated, so eval.every cannot be 0")
        if (name := self.early_stopping.metric.removeprefix("val/")) not in self.round_metrics:
            hint = suggest(name, self.round_metrics)
            raise InputError(f"early_stopping.metric: the rounds' evaluations measure no {name!r}. {hint}")
        return self

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        """The defaults of two keys follow other sections. They still count as left out."""
        if self.has_central_privacy and "sampler" not in self.model_fields_set:
            vars(self)["sampler"] = SAMPLING_RULES.parse("poisson")
        if self._leaves_weighting_open:
            weighting = type(self.algorithm).model_fields["weighting"].default
            is_mean = type(self.aggregation) is Mean
            if self.privacy or self.asynchronous or isinstance(self.sampler, PowerOfChoice) or not is_mean:
                weighting = "uniform"
            if weighting != vars(self.algorithm)["weighting"]:
                vars(self)["algorithm"] = self.algorithm.model_copy()
                vars(self.algorithm)["weighting"] = weighting
        check_combination(self)
        return self

    @property
    def _leaves_weighting_open(self) -> bool:
        algorithm = self.algorithm
        is_left_out = isinstance(algorithm, FedAvg) and "weighting" not in algorithm.model_fields_set
        return is_left_out and type(algorithm).model_fields["weighting"].default in ("samples", "uniform")

    def as_written(self) -> dict[str, Any]:
        """As `to_dict`, but what follows from other sections will follow an override of those too."""
        settings = self.to_dict()
        settings["data"]["source"] = self.data.source.as_written()
        if "sampler" not in self.model_fields_set:
            del settings["sampler"]
        if self._leaves_weighting_open:
            del settings["algorithm"]["weighting"]
        return settings

    @property
    def has_central_privacy(self) -> bool:
        return self.privacy is not None and self.privacy.mode == "central"

    @property
    def round_components(self) -> tuple[Options | None, ...]:
        """The sections of the rounds, besides the algorithm, in which the user may name a class of theirs."""
        return self.sampler, self.compression, self.aggregation, self.attack, self.asynchronous

    @property
    def scored_models(self) -> list[ScoredModel]:
        """In the order of the results."""
        models = [ScoredModel(self.algorithm.title)]
        if self.algorithm.has_shared_model:
            models.append(ScoredModel(self.algorithm.title, is_shared=True))
        return models + [ScoredModel(method.title, is_personalized=True) for method in self.personalize]

    @property
    def metrics(self) -> list[str]:
        """All that its results may hold."""
        measured = (name for diagnostic in self.eval.diagnostics for name in diagnostic.metrics)
        further = self.task.metrics[1:]
        return [*METRICS, *further, *(f"pooled_{name}" for name in further), *measured]

    @property
    def round_metrics(self) -> list[str]:
        """Those that every evaluation takes, and not only the final scoring."""
        measured = (name for diagnostic in self.eval.curves for name in diagnostic.metrics)
        further = self.task.metrics[1:]
        return [*OWN_METRICS, *further, *(f"pooled_{name}" for name in further), *measured]

    def participants(self, clients: int) -> int:
        """How many of `clients` take part in a round."""
        if self.participation is not None:
            return max(1, int(self.participation * clients + 0.5))
        if self.clients_per_round is not None and self.clients_per_round > clients:
            raise InputError(
                f"clients_per_round is {self.clients_per_round}, but only {clients} clients have training "
                "data. Lower it, or raise data.partition.clients."
            )
        return self.clients_per_round or clients

"""An experiment's `early_stopping` section."""

from typing import Any

from pydantic import PositiveInt, field_validator, model_validator

from rayfl.config.objectives import Mode, default_mode
from rayfl.core.errors import InputError
from rayfl.core.options import Options


class EarlyStopping(Options):
    metric: str = "val/local"
    patience: PositiveInt | None = 10  # evaluations without a better score; None plays every round
    mode: Mode = "max"

    @model_validator(mode="before")
    @classmethod
    def _mode_follows_the_metric(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(metric := given.get("metric"), str):
            return {"mode": default_mode(metric), **given}
        return given

    @field_validator("metric")
    @classmethod
    def _is_a_validation_metric(cls, metric: str) -> str:
        if not metric.startswith("val/"):
            raise InputError(f"the best round is chosen on validation data, not on {metric}. Use val/local")
        return metric

"""From a sweep's experiment, and one trial's changes to it, to that trial's experiment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayfl.config.defaults import ChangedDefaults
from rayfl.config.overrides import apply_overrides, dotted
from rayfl.config.paths import anchor_paths
from rayfl.config.reading import read_for_folder
from rayfl.config.schema import Experiment
from rayfl.core.errors import InputError
from rayfl.core.options import as_list
from rayfl.core.tensors import is_within


def trial_experiment(
    settings: dict[str, Any], changes: Mapping[str, Any], base: Path, defaults: ChangedDefaults | None = None
) -> Experiment:
    """A trial keeps the experiment's personalizer if there is just one, and otherwise sets its own."""
    changes = dict(sorted(dotted(changes).items(), key=lambda item: item[0].count(".")))
    if len(as_list(settings.get("personalize"))) > 1:
        settings = settings | {"personalize": None}
        if "personalize" not in changes and (keys := [k for k in changes if is_within(k, "personalize")]):
            raise InputError(
                f"{keys[0]}: the experiment has several personalizers. Set `personalize` to one."
            )
    experiment, _ = read_for_folder(anchor_paths(apply_overrides(settings, changes), base), None, defaults)
    if len(experiment.personalize) > 1:
        raise InputError("a trial has at most one personalizer. Make each a method of its own.")
    return experiment

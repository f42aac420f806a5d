"""From a file, a dict or an `Experiment`, with overrides, to a checked `Experiment`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayfl.config.defaults import ChangedDefaults, kept_defaults
from rayfl.config.messages import explained
from rayfl.config.overrides import apply_overrides
from rayfl.config.paths import anchor_paths
from rayfl.config.schema import Experiment
from rayfl.storage.yaml_files import read_mapping

ExperimentLike = Experiment | Mapping[str, Any] | str | os.PathLike[str]


def read_experiment(
    given: ExperimentLike, overrides: Mapping[str, Any] | None = None, defaults: ChangedDefaults | None = None
) -> Experiment:
    """With the `defaults` that a folder has recorded, a key that is left out means what it meant then."""
    if isinstance(given, Experiment) and not overrides:
        experiment = given
    else:
        origin = "" if isinstance(given, Experiment | Mapping) else f"{given}: "
        settings = apply_overrides(read_settings(given, Path.cwd()), overrides or {})
        with explained(origin, Experiment, overrides or ()):
            experiment = Experiment.model_validate(anchor_paths(settings, Path.cwd()))
    if defaults is None:
        return experiment
    return read_experiment(experiment, kept_defaults(experiment, defaults))


def read_settings(given: ExperimentLike, base: Path) -> dict[str, Any]:
    """The experiment as plain data, unchecked. A dict's paths are relative to `base`, and a file's to it."""
    if isinstance(given, Experiment):
        settings = given.to_dict()
        settings["data"]["source"] = given.data.source.as_written()
        return settings
    if isinstance(given, Mapping):
        return anchor_paths(given, base)
    return anchor_paths(read_mapping(Path(given)), Path(given).absolute().parent)

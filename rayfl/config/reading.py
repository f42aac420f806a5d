"""From a file, a dict or an `Experiment`, with overrides, to a checked `Experiment`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayfl.config.defaults import ChangedDefaults, with_kept_defaults
from rayfl.config.limits import check_given
from rayfl.config.messages import explained
from rayfl.config.overrides import apply_overrides
from rayfl.config.paths import anchor_paths
from rayfl.config.schema import Experiment
from rayfl.storage.yaml_files import read_mapping

ExperimentLike = Experiment | Mapping[str, Any] | str | os.PathLike[str]


def read_experiment(given: ExperimentLike, overrides: Mapping[str, Any] | None = None) -> Experiment:
    if isinstance(given, Experiment) and not overrides:
        return given
    check_given(overrides, "the overrides")
    origin = "" if isinstance(given, Experiment | Mapping) else f"{given}: "
    settings = anchor_paths(apply_overrides(read_settings(given, Path.cwd()), overrides or {}), Path.cwd())
    with explained(origin, Experiment, overrides or ()):
        return Experiment.model_validate(settings)


def read_for_folder(
    given: ExperimentLike, overrides: Mapping[str, Any] | None, defaults: ChangedDefaults | None
) -> tuple[Experiment, dict[str, Any]]:
    """The experiment under a folder's recorded `defaults`, and the former defaults that it keeps."""
    if defaults is None:
        return read_experiment(given, overrides), {}
    with explained():
        if not isinstance(given, Experiment):
            return with_kept_defaults(read_experiment(given, overrides), defaults)
        # Overriding an object writes out all its keys, so it would no longer show which were left out.
        experiment, kept = with_kept_defaults(given, defaults)
    overrides = overrides or {}
    return read_experiment(experiment, overrides), {k: v for k, v in kept.items() if k not in overrides}


def read_settings(given: ExperimentLike, base: Path) -> dict[str, Any]:
    """The experiment as plain data, unchecked. A dict's paths are relative to `base`, and a file's to it."""
    if isinstance(given, Experiment):
        return given.as_written()
    if isinstance(given, Mapping):
        check_given(given, "the experiment")
        return anchor_paths(given, base)
    return anchor_paths(read_mapping(Path(given)), Path(given).absolute().parent)

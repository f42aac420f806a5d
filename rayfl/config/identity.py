"""What "the same experiment" means: for a resume, for a sweep's folders, and for a report.

An experiment's identity is its settings, with hashes of the data and the code that it reads. A key that was
added after release 1 counts only when it is switched on, so adding one changes no stored hash. Once it is on,
it counts as changing the rounds, unless it lies in one of the sections that are named here.

Folders are named by these hashes, so the order and the form of what is hashed are part of the stored format.
What the run built (build_record.py) is in no hash. Each folder holds that record, and it is compared there.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rayfl.config.build_record import NAMES, ROUNDS, SCORES, conflicts
from rayfl.config.defaults import is_later_and_off
from rayfl.config.length_dependence import dependence_on_length
from rayfl.config.paths import is_same_file
from rayfl.config.schema import Experiment
from rayfl.config.sweep_schema import Sweep
from rayfl.core.options import Options
from rayfl.core.tensors import digest
from rayfl.core.user_code import is_reference, source_digest
from rayfl.engine.choice import EngineSettings
from rayfl.evaluation.labels import ScoredModel
from rayfl.evaluation.metrics import SAMPLE_MEANS
from rayfl.models.foundation.frozen import FrozenWeight
from rayfl.models.network import Network
from rayfl.storage.run_state import short_hash
from rayfl.storage.summary import BuildRecord

Settings = dict[str, Any]
StoredRecord = Callable[["Identity"], BuildRecord]  # of the folder that it names; empty where there is none

_CHANGE_NO_RESULT = ("runtime", "report")
_CHANGE_NO_ROUND = ("personalize", "eval")  # each hash below places these two itself
# A resume may change these. Whether it may change `rounds` has a rule of its own.
_FREE_ON_RESUME = (*_CHANGE_NO_RESULT, *_CHANGE_NO_ROUND, "rounds", "format")
# The hashes place these keys of `eval` one by one. Any other is added to all of them.
_PLACED_EVAL_KEYS = ("every", "panel", "target", "diagnostics")
# These decide which trials a method gets, so a sweep's folder holds one value of each.
_SEARCH_KEYS = ("metric", "mode", "search", "scheduler", "space", "trials")
_FILE_KEYS = ("name", "root", "backbone", "init")


@dataclass(frozen=True)
class Identity:
    experiment: Experiment  # with its engine resolved
    inputs: dict[str, str]  # hashes of what the rounds read from outside the experiment
    personalizer_code: dict[str, dict[str, str]]  # likewise for each personalizer, by its label
    built: BuildRecord = field(default_factory=dict)
    # Above 0 where a sweep's folder has the same settings and inputs already, but built something else.
    stage_variant: int = 0
    trial_variant: int = 0

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        data_digest: str,
        network: Network,
        built: BuildRecord,
        init: str | None = None,
        files: Mapping[str, str] = {},
    ) -> "Identity":
        """`init` is a hash of the weights that the model starts from, and `files` has any others by key."""
        inputs = {"data": data_digest} | ({"init": init} if init else {}) | dict(files)
        # No checkpoint holds a backbone, so a resumed run must meet the same one again.
        if frozen := {name: t for name, t in network.tensors().items() if isinstance(t, FrozenWeight)}:
            inputs["backbone"] = digest(dict(frozen)).hex()
        for part in (experiment.task, experiment.model, experiment.algorithm, *experiment.round_components):
            inputs |= _code_digests(part) if part else {}
        personalizer_code = {one.title: _code_digests(one) for one in experiment.personalize}
        return cls(experiment, inputs, personalizer_code, built)

    @property
    def code(self) -> dict[str, str]:
        """A hash of each piece of the user's code, by its reference."""
        found = {name: value for name, value in self.inputs.items() if is_reference(name)}
        for digests in self.personalizer_code.values():
            found |= digests
        return found

    def stage_key(self) -> str:
        """A hash of all that determines the federated stage and its log."""
        return self._stage_key

    @cached_property
    def _stage_key(self) -> str:
        settings, evaluation = canonical(self.experiment), self.experiment.eval
        for key in (*_CHANGE_NO_RESULT, "personalize"):
            settings.pop(key, None)
        del settings["engine"]["personal_cohort_size"]
        settings["eval"] = [evaluation.every, list(map(canonical, evaluation.during_rounds))]
        settings["eval"] += self._other_eval_keys()
        return _hash([settings, self.inputs], self.stage_variant)

    def scores_key(self, fingerprint: str | None, model: ScoredModel) -> str:
        """A hash of all that determines a model's scores. `fingerprint` is the federated stage's."""
        experiment = self.experiment
        parts: list[object] = [fingerprint, list(self.inputs.values()), experiment.eval.panel]
        parts += [model.is_shared, experiment.model.pass_size, canonical(experiment.task)]
        parts += map(canonical, experiment.eval.diagnostics)
        for method in experiment.personalize:
            if method.title == model.personalizer:
                parts += [canonical(method) | {"label": None}, self.personalizer_code[method.title]]
                parts.append(experiment.engine.personal_cohort_size)
        if not SAMPLE_MEANS.issuperset(experiment.task.metrics):
            parts.append("with outputs")  # which release 1 did not store, and pooled scores may need
        return _hash(parts + self._other_eval_keys())

    def trial_key(self) -> str:
        """A hash of all that determines a run's results."""
        settings = canonical(self.experiment)
        parts = [self.stage_key(), settings["personalize"], settings["eval"], self.personalizer_code]
        if self.experiment.personalize:
            parts.append(self.experiment.engine.personal_cohort_size)
        return _hash(parts, self.trial_variant)

    def apart_from(self, of_stage: StoredRecord, of_trial: StoredRecord) -> "Identity":
        """The first variant whose keys name no folder of a sweep that built something else."""
        has_variant = self.stage_variant or self.trial_variant
        identity = replace(self, stage_variant=0, trial_variant=0) if has_variant else self
        while conflicts(of_stage(identity), self.built, ROUNDS):
            identity = replace(identity, stage_variant=identity.stage_variant + 1)
        while conflicts(of_trial(identity), self.built, ROUNDS, SCORES, NAMES):
            identity = replace(identity, trial_variant=identity.trial_variant + 1)
        return identity

    def changes_from(self, stored: Settings, inputs: Mapping[str, str], built: BuildRecord) -> list[str]:
        """Why a run with these settings and inputs cannot be continued. Its data and code may have moved."""
        if changes := settings_changes(stored, self.experiment, files_may_move=True):
            return changes
        known = {(_without_folders(name), value) for name, value in inputs.items()}
        changes = [
            f"{name}: its contents have changed"
            + (", or those of a file that it imports" if is_reference(name) else "")
            for name, value in self.inputs.items()
            if (_without_folders(name), value) not in known
        ]
        return changes or [f"{thing} changed" for thing in conflicts(built, self.built, ROUNDS)]

    def with_stored_engine(self, asked: EngineSettings, stored: Settings) -> "Identity":
        """With what `asked` leaves open resolved as in `stored`, since the rule may have changed."""
        left_open = ["name"] if asked.name == "auto" else []
        if asked.cohort_size is None:
            left_open.append("cohort_size")
            if asked.personal_cohort_size is None:
                left_open.append("personal_cohort_size")
        resolved = {key: value for key, value in stored.get("engine", {}).items() if key in left_open}
        engine = self.experiment.engine.model_copy(update=resolved)
        return replace(self, experiment=self.experiment.model_copy(update={"engine": engine}))

    def _other_eval_keys(self) -> list[object]:
        return [item for item in canonical(self.experiment.eval).items() if item[0] not in _PLACED_EVAL_KEYS]


def canonical(options: Options) -> Settings:
    """The settings as plain data that is the same in every release: later keys are left out while off."""
    return _without_later_keys(options.to_dict(), options, None)


def settings_changes(stored: Settings, experiment: Experiment, files_may_move: bool = False) -> list[str]:
    """A line for each difference that stops `experiment` from continuing the rounds of `stored`."""
    asked = _without_later_keys(experiment.to_dict(), experiment, stored)
    stored = _with_moved_options(stored, asked)
    if files_may_move:
        stored, asked = _without_folders(stored), _without_folders(asked)
    stored, asked = _without_scoring(stored, experiment), _without_scoring(asked, experiment)
    changes = [
        line
        for key in asked | stored
        if key not in _FREE_ON_RESUME
        for line in differences(stored.get(key), asked.get(key), key)
    ]
    if experiment.early_stopping and not changes:
        keys = ["every", "clients"]
        metric = experiment.early_stopping.metric.removeprefix("val/")
        if any(metric in diagnostic.metrics for diagnostic in experiment.eval.curves):
            keys.append("diagnostics")
        old, new = ({key: one.get("eval", {}).get(key) for key in keys} for one in (stored, asked))
        changes += [f"{line} (early_stopping depends on it)" for line in differences(old, new, "eval")]
    if reason := _why_rounds_are_fixed(stored.get("rounds", 0), experiment):
        changes.append(f"rounds: {stored.get('rounds', 0)} -> {experiment.rounds} ({reason})")
    return changes


def sweep_changes(stored: Settings, before: Experiment, sweep: Sweep, experiment: Experiment) -> list[str]:
    """A line for each difference that keeps `sweep` out of the folder of `stored`, which ran `before`."""
    asked = _without_later_keys(sweep.to_dict(), sweep, stored)
    changes = [line for key in _SEARCH_KEYS for line in differences(stored.get(key), asked.get(key), key)]
    return changes + settings_changes(before.to_dict(), experiment)


def repetition_key(stored: Settings, inputs: Mapping[str, str], rounds_only: bool = False) -> str:
    """Equal for stored runs that differ only in `seed` and `data.redraw`. It loads none of the user's code.

    With `rounds_only`, they may also differ in what follows or measures the rounds.
    """
    ignored = {"seed", *_CHANGE_NO_RESULT}
    if rounds_only:
        ignored.update(_CHANGE_NO_ROUND)
    kept = {key: value for key, value in stored.items() if key not in ignored}
    if stored["data"].get("redraw") is not None:
        kept["data"], inputs = stored["data"] | {"redraw": True}, {**inputs, "data": ""}
    return json.dumps([kept, inputs], sort_keys=True, default=str)


def differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("name") != new.get("name"):
            yield from differences(old.get("name"), new.get("name"), key)
            return
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield f"{key}: {'null' if old is None else old} -> {'null' if new is None else new}"


def _hash(parts: object, variant: int = 0) -> str:
    return short_hash(json.dumps([parts, variant] if variant else parts).encode())


def _code_digests(options: Options) -> dict[str, str]:
    return {reference: source_digest(reference) for reference in _references(options.to_dict())}


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(name := node.get("name"), str) and is_reference(name):
            yield name
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from _references(item)


def _without_later_keys(written: Any, value: Any, stored: Any) -> Any:
    """Drop later keys that are off from `written`, the plain form of `value`, unless `stored` has them."""
    if isinstance(value, tuple) and isinstance(written, list):
        is_alike = isinstance(stored, list) and len(stored) == len(written)
        return list(map(_without_later_keys, written, value, stored if is_alike else [None] * len(written)))
    if not (isinstance(value, Options) and isinstance(written, dict)):
        return written
    kept, stored = dict(written), stored if isinstance(stored, dict) else {}
    for key in type(value).model_fields.keys() & written.keys():
        if key not in stored and is_later_and_off(value, key):
            del kept[key]
        else:
            kept[key] = _without_later_keys(written[key], getattr(value, key), stored.get(key))
    return kept


def _without_folders(node: Any, key: str = "name") -> Any:
    """Settings in which each file has only its name."""
    if key == "partition" and isinstance(node, dict) and node.get("name") == "file":
        return node | {"path": Path(node["path"]).name}
    if key == "clock" and isinstance(node, dict) and isinstance(node.get("table"), str):
        return node | {"table": Path(node["table"]).name}
    if isinstance(node, dict):
        return {name: _without_folders(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return [_without_folders(item, key) for item in node]
    is_file = key in _FILE_KEYS and isinstance(node, str) and Path(node).is_absolute()
    return Path(node).name if is_file else node


def _with_moved_options(stored: Any, asked: Any, is_own: bool = False) -> Any:
    """`stored`, with the path that `asked` has for each file that an option of the user's own code names."""
    if isinstance(stored, dict) and isinstance(asked, dict):
        is_own = is_own or is_reference(str(stored.get("name")))
        return {
            key: value if key == "name" else _with_moved_options(value, asked.get(key), is_own)
            for key, value in stored.items()
        }
    if isinstance(stored, list) and isinstance(asked, list) and len(stored) == len(asked):
        return [_with_moved_options(*pair, is_own) for pair in zip(stored, asked, strict=True)]
    if is_own and isinstance(stored, str) and isinstance(asked, str) and is_same_file(stored, asked):
        return asked
    return stored


def _without_scoring(settings: Settings, experiment: Experiment) -> Settings:
    """Settings without the options of the task, the model and the engine that no round reads."""
    task, model = (
        {key: value for key, value in settings.get(part, {}).items() if key not in component.scoring_options}
        for part, component in (("task", experiment.task), ("model", experiment.model))
    )
    task["metrics"] = task.get("metrics", [])[:1]
    engine = settings.get("engine", {}) | {"personal_cohort_size": None}
    return settings | {"task": task, "model": model, "engine": engine}


def _why_rounds_are_fixed(stored: Any, experiment: Experiment) -> str | None:
    if experiment.rounds == stored:
        return None
    if not isinstance(stored, int) or experiment.rounds < stored:
        return "it may only grow"
    return dependence_on_length(experiment, stored)

"""Chooses the folders of trials and stages.

A folder is named by a hash of settings, data and code. What its run built, such as the tensors that a model
read from a file, is recorded inside. A run that builds something else gets the next free name.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rayfl.config.build_record import NAMES, ROUNDS, SCORES, conflicts
from rayfl.config.identity import Identity
from rayfl.storage.folder import RunFolder
from rayfl.storage.summary import BuildRecord
from rayfl.storage.sweep_folder import SweepFolder
from rayfl.tune.moving import FormerPlaces


class FolderNames:
    """Each name is a path within `root`, which is None for a sweep that has no folder yet."""

    def __init__(self, root: Path | None) -> None:
        self._root = root
        self._places = None if root is None else FormerPlaces(SweepFolder(root))

    def trial(self, identity: Identity, prefix: str) -> str:
        identity = identity.apart_from(self._of_stage, lambda one: self._record(self._trial(one, prefix)))
        return self._trial(identity, prefix)

    def stage(self, identity: Identity, rounds: int | None = None) -> str:
        """With `rounds`, of the stage that differs only in those."""
        if rounds is not None:
            identity = replace(identity, experiment=identity.experiment.model_copy(update={"rounds": rounds}))
        return self._stage(identity.apart_from(self._of_stage, lambda _: {}))

    def is_stored(self, name: str) -> bool:
        return self._root is not None and (self._root / name).exists()

    def save_former_places(self) -> None:
        if self._places:
            self._places.save()

    def _trial(self, identity: Identity, prefix: str) -> str:
        return self._name(identity, lambda one: prefix + one.trial_key(), ROUNDS, SCORES, NAMES)

    def _stage(self, identity: Identity) -> str:
        return self._name(identity, lambda one: f"stages/{one.stage_key()}", ROUNDS)

    def _of_stage(self, identity: Identity) -> BuildRecord:
        return self._record(self._stage(identity))

    def _name(self, identity: Identity, name_of: Callable[[Identity], str], *topics: str) -> str:
        """A stored folder that built the same; else one that built something else; else a new one."""
        others = []
        for name in self._places.find(identity, name_of) if self._places else ():
            if not conflicts(self._record(name), identity.built, *topics):
                return name
            others.append(name)
        return others[0] if others else name_of(identity)

    def _record(self, name: str) -> BuildRecord:
        return RunFolder(self._root / name).build_record() if self._root and self.is_stored(name) else {}

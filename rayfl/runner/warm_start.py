"""`init`: the model starts from the weights of a run folder or a file.

The weights go in before the algorithm prepares the model, since it may copy them. Those of the layers that
the algorithm adds go in afterwards.
"""

import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rayfl.config.schema import Experiment
from rayfl.core.errors import InputError, reading
from rayfl.core.notices import Caution
from rayfl.core.tensors import Role, Tensors, copied, digest, is_within
from rayfl.data.federation import Federation
from rayfl.data.wording import short_list
from rayfl.models.foundation.frozen import FrozenWeight
from rayfl.models.network import Network
from rayfl.storage.checkpoints import load_tensors
from rayfl.storage.folder import RunFolder

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")  # under which training scripts save weights
_WRAPPERS = ("module.", "_orig_mod.")  # what DataParallel and torch.compile put before every name
_MAY_HAVE_TRAINED = "so it may have trained on"


class WarmStart:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"init: there is no file or run folder {path}")
        self._path = path
        home = RunFolder(path if path.is_dir() else path.parent)
        is_runs_file = path.absolute() in (home.model, home.init) and home.summary.exists()
        self._run = home if path.is_dir() or is_runs_file else None
        self.tensors = _of_run(home) if path.is_dir() else _of_file(path)
        if not self.tensors:
            raise InputError(f"init: {path} has no weights. A run stores only those that its clients share.")
        self.digest = digest(self.tensors).hex()
        self._unused = dict(self.tensors)
        self._loaded: set[str] = set()  # by their names in the model as it was built
        self._own: dict[str, Role] = {}  # likewise, all that it could load
        self._has_head = False

    def load_model(self, network: Network) -> None:
        for wrapper in _WRAPPERS:
            if self._unused.keys().isdisjoint(network.aliases()):
                self._unused = {name.removeprefix(wrapper): one for name, one in self._unused.items()}
        self._own = _stored_names(network)
        self._loaded = self._load(network, set(self._own))

    def load_additions(self, network: Network, new_names: Mapping[str, str]) -> list[str]:
        """`network` is as the algorithm has prepared it. It gives the notices."""
        loaded = {new_names[name] for name in self._loaded if name in new_names}
        loaded |= self._load(network, _stored_names(network).keys() - loaded)
        if not loaded:
            raise InputError(
                f"init: no tensor of {self._path} fits the model. It has {short_list(self.tensors)}, and "
                f"the model has {short_list(self._own)}."
            )
        own = (
            new_names[name]
            for name, role in self._own.items()
            if name in new_names and role is not Role.COUNTER
        )
        missing, head = [name for name in own if name not in loaded], network.layout.groups["head"]
        notices = [f"init: {len(loaded)} tensors come from {self._path.name}."]
        if not head.isdisjoint(missing):
            notices.append(f"init: the head starts afresh, since {self._path.name} has none of its size.")
        if others := [name for name in missing if name not in head]:
            if self._run is None:
                raise InputError(
                    f"init: {self._path} lacks {short_list(others)}. Only the head may be missing."
                )
            text = f"init: a run stores only its shared weights, so these start afresh: {short_list(others)}."
            notices.append(Caution(text))
        if unused := [name for name in self._unused if not is_within(name, network.head)]:
            notices.append(Caution(f"init: the model has no place for {short_list(unused)}."))
        self._has_head = head.isdisjoint(missing)
        return notices

    def require_vocabulary(self, federation: Federation) -> None:
        """Weights that were trained on other ids would fit in shape, and mean nothing."""
        tokens = (federation.encoding or {}).get("tokens")
        if tokens and self._run and self._run.model_description.exists():
            with reading(self._run.model_description, "JSON"):
                stored = json.loads(self._run.model_description.read_bytes()).get("tokens", tokens)
            if stored["vocabulary"] != tokens["vocabulary"]:
                raise InputError(
                    f"init: {self._path.name} has another vocabulary, since its training text was another. "
                    "To carry a model over, tokenize both texts in one way and give the ids."
                )

    def data_cautions(self, experiment: Experiment, federation: Federation, data: str) -> Iterator[Caution]:
        """`data` is the federation's digest."""
        if self._run is None:
            return
        summary, source = self._run.read_summary(), self._run.read_config()["data"]["source"]["name"]
        if self._has_head and summary.classes != list(federation.classes):
            yield Caution(f"init: the head of {self._path.name} was trained on other classes, and is kept.")
        is_same_source = Path(source).name == Path(experiment.data.source.name).name
        is_inherited = any(_MAY_HAVE_TRAINED in text for text in summary.cautions)
        if is_same_source and (is_inherited or summary.inputs["data"] != data):
            held_out = "validation" if len(federation.central) else "validation and test"
            yield Caution(
                f"init: {self._path.name} has met another split of the same source, {_MAY_HAVE_TRAINED} this "
                f"run's {held_out} rows."
            )

    def _load(self, network: Network, wanted: set[str]) -> set[str]:
        """It gives the names that it has loaded. A head is loaded whole, or not at all."""
        live, aliases = network.tensors(), network.aliases()
        given = {alias: name for alias, name in aliases.items() if name in wanted and alias in self._unused}
        found = {name: self._unused[alias] for alias, name in given.items()}
        head = {name for name in wanted if name in network.layout.groups["head"]}
        fitting = {name for name, tensor in found.items() if tensor.shape == live[name].shape}
        if any(network.layout.roles[name] is not Role.COUNTER for name in head - fitting):
            found = {name: tensor for name, tensor in found.items() if name not in head}
        for name, tensor in found.items():
            if name not in fitting:
                raise InputError(
                    f"init: {name} has the shape {tuple(tensor.shape)} in {self._path}, but "
                    f"{tuple(live[name].shape)} in the model. Only the head may differ."
                )
            if network.layout.roles[name] is not Role.FROZEN and not tensor.isfinite().all():
                raise InputError(f"init: {name} is not finite in {self._path}")
        network.load(found)
        self._unused = {alias: one for alias, one in self._unused.items() if given.get(alias) not in found}
        return set(found)


def _stored_names(network: Network) -> dict[str, Role]:
    """Of the tensors that a state dict holds. A foundation model's backbone has a source of its own."""
    stored = network.module.state_dict(keep_vars=True)
    return {
        name: role
        for name, role in network.layout.roles.items()
        if name in stored and not isinstance(stored[name], FrozenWeight)
    }


def _of_run(folder: RunFolder) -> Tensors:
    try:
        status = folder.read_summary().status
    except InputError as error:
        raise InputError(f"init: {error}") from error
    if status != "finished":
        raise InputError(f"init: the run in {folder.path} has not finished: it is {status}")
    with reading(folder.model, "the weights of a run"):
        return load_tensors(folder.model)


def _of_file(path: Path) -> Tensors:
    content: Any
    with reading(path, "a state dict"):
        if path.suffix.lower() == ".safetensors":
            content = load_file(path)
        else:
            try:
                content = torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:  # whose text advises running the file's code
                raise InputError(
                    f"init: {path} holds something other than tensors, so it was not loaded. Save the "
                    "weights with torch.save(model.state_dict(), FILE)."
                ) from None
    for key in _CHECKPOINT_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not (isinstance(content, Mapping) and all(isinstance(one, Tensor) for one in content.values())):
        raise InputError(f"init: {path} is no state dict, which maps names to tensors")
    return copied({str(name): tensor for name, tensor in content.items()})

"""The federations that a sweep has built. With `repartition`, every method asks for each seed's again."""

import json
from dataclasses import dataclass

from rayfl.config.schema import Experiment
from rayfl.core.labels import LabelKind
from rayfl.data.federation import Federation
from rayfl.data.settings import DataSettings
from rayfl.runner.preparation import build_data

_ALWAYS_KEPT = 2
_MOST_BYTES = 512 * 2**20  # of all of them, if there are more


@dataclass(frozen=True)
class _DataKey:
    settings: DataSettings
    labels: LabelKind
    new_clients: int

    def __hash__(self) -> int:
        return hash(json.dumps(self.settings.to_dict()))


class KeptData:
    def __init__(self) -> None:
        self._built: dict[_DataKey, tuple[Federation, str]] = {}  # in the order of their last use

    def of(self, experiment: Experiment) -> tuple[Federation, str]:
        """The federation and its digest."""
        key = _DataKey(experiment.data, experiment.task.label_kind, experiment.new_clients)
        self._built[key] = self._built.pop(key) if key in self._built else build_data(experiment)
        while len(self._built) > _ALWAYS_KEPT and self._nbytes() > _MOST_BYTES:
            del self._built[next(iter(self._built))]
        return self._built[key]

    def _nbytes(self) -> int:
        return sum(federation.x.nbytes + federation.y.nbytes for federation, _ in self._built.values())

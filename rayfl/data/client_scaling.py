"""Standardizes a table's numeric columns at each client, on that client's own training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayfl.data.dataset import Array
from rayfl.data.features import scaled

_STATISTICS = ("fill", "mean", "std")


@dataclass(frozen=True)
class ClientScaling:
    """A client that has no value in a column, or only one, takes what it lacks from the pooled scaling."""

    columns: dict[str, Array]  # for each client, a fill, a mean and a standard deviation

    @classmethod
    def fit(
        cls, table: Array, features: Sequence[Mapping[str, Any]], owner: Array, trained: Array, clients: int
    ) -> "ClientScaling":
        numeric = (feature for feature in features if feature["category"] is None)
        return cls(
            {f["column"]: _fit(table[f["column"]][trained], owner[trained], clients, f) for f in numeric}
        )

    def apply(self, x: Array, table: Array, features: Sequence[Mapping[str, Any]], owner: Array) -> None:
        """To the rows of `x` that a client holds."""
        held = owner >= 0
        for place, feature in enumerate(features):
            if (name := feature["column"]) in self.columns:
                own = dict(zip(_STATISTICS, self.columns[name][owner[held]].T, strict=True))
                x[held, place] = scaled(table[name][held], {"column": name} | own)

    def of(self, client: int, features: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The features, as they are at that client."""
        own = {
            n: dict(zip(_STATISTICS, rows[client].tolist(), strict=True)) for n, rows in self.columns.items()
        }
        return [{**feature, **own.get(feature["column"], {})} for feature in features]


def _fit(values: Array, owner: Array, clients: int, pooled: Mapping[str, Any]) -> Array:
    is_known = ~np.isnan(values)
    in_order = values[is_known][np.lexsort((values[is_known], owner[is_known]))]
    counts = np.bincount(owner[is_known], minlength=clients)
    some = np.flatnonzero(counts)
    first, last = (counts.cumsum() - counts)[some], counts.cumsum()[some] - 1
    found = np.tile([pooled[key] for key in _STATISTICS], (clients, 1))
    fill, mean, std = found.T
    fill[some] = mean[some] = (in_order[(first + last) // 2] + in_order[(first + last + 1) // 2]) / 2
    filled, rows = np.where(is_known, values, fill[owner]), np.bincount(owner, minlength=clients)
    varied = some[in_order[first] < in_order[last]]
    mean[varied] = np.bincount(owner, filled, clients)[varied] / rows[varied]
    std[varied] = np.sqrt(np.bincount(owner, (filled - mean[owner]) ** 2, clients)[varied] / rows[varied])
    return found

"""The labels of a run's results, such as `fedavg`, `ditto.shared` and `lp_ft.new`.

Labels are only ever built, never taken apart: a user's own label may end in anything.
"""

from typing import NamedTuple


class ScoredModel(NamedTuple):
    """One of the models that a run scores."""

    method: str  # the title of the algorithm or of a personalizer
    is_personalized: bool = False  # whether `method` is a personalizer
    is_shared: bool = False  # whether it is the algorithm's model without any client's own part

    @property
    def label(self) -> str:
        return shared_label(self.method) if self.is_shared else self.method

    @property
    def personalizer(self) -> str | None:
        return self.method if self.is_personalized else None


def shared_label(algorithm: str) -> str:
    return f"{algorithm}.shared"


def new_clients_label(label: str) -> str:
    """Where the results have the same model's scores on the clients that took no part in the rounds."""
    return f"{label}.new"

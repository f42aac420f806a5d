"""What a running experiment tells whoever is watching."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int
    total: int
    detail: str = ""
    row: dict[str, float | None] | None = None  # of rounds.parquet, if a round has just ended


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Evaluated:
    row: dict[str, float | None]  # of rounds.parquet; with early stopping, it has the best scores so far


Event = Progress | Notice | Evaluated

"""What a running experiment tells whoever is watching."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    stage: str
    done: int
    total: int
    detail: str = ""


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Evaluated:
    row: dict[str, float | None]  # of rounds.parquet


Event = Progress | Notice | Evaluated

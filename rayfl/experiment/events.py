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


Event = Progress | Notice

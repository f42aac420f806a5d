"""How a method is told from the others, in every figure of a page."""

from dataclasses import dataclass
from typing import Any

# Petroff, "Accessible Color Sequences for Data Visualization", 2021, with the paler colours last.
_COLOURS = (
    *("#3f90da", "#ffa90e", "#bd1f01", "#832db6", "#717581"),
    *("#a96b59", "#92dadd", "#e76300", "#b9ac70", "#94a4a2"),
)
# One more than the colours, so that no pair of colour and marker recurs among 110 methods.
_MARKERS = "osD^vPX<>hp"
_DASHES = ("solid", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))

Drawn = dict[str, Any]  # how a line or a mark is drawn, as keywords of matplotlib's

INK, GREY, SHADE = "#1c2330", "#5b6472", "#eef0f4"


@dataclass(frozen=True)
class Look:
    number: int

    @property
    def colour(self) -> str:
        return _COLOURS[self.number % len(_COLOURS)]

    @property
    def point(self) -> Drawn:
        return {"color": self.colour, "marker": _MARKERS[self.number % len(_MARKERS)], "linestyle": "none"}

    @property
    def line(self) -> Drawn:
        return self.point | {"linestyle": _DASHES[self.number // len(_COLOURS) % len(_DASHES)]}

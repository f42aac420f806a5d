"""Clips each update to a norm C, which may adapt.

Andrew et al., "Differentially Private Learning with Adaptive Clipping", NeurIPS 2021. Each client also sends
b_i, which is 1 if its update was within C. With b the share of such clients, C ← C·exp(−0.2·(b − quantile)).
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, PositiveFloat
from torch import Tensor

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.randomness import generator
from rayfl.core.server import Server
from rayfl.core.tensors import State, Tensors
from rayfl.core.uploads import Upload
from rayfl.simulation.updates import RoundStep, Uploads, update_of

_RATE = 0.2


def _norm_or_adaptive(given: Any) -> Any:
    if given != "adaptive" and not (isinstance(given, int | float) and given > 0):
        raise InputError(f"expected a norm above 0, or adaptive, not {given!r}")
    return given


ClipSetting = Annotated[PositiveFloat | Literal["adaptive"], BeforeValidator(_norm_or_adaptive)]


def clip_in_place(vector: Tensor, bound: float) -> Tensor:
    """It gives the norm that the vector had."""
    norm = torch.dot(vector, vector).sqrt()
    if not vector.is_cpu or float(norm) > bound:  # a GPU would be waited for
        vector.mul_((bound / norm).clamp(max=1))
    return norm


@dataclass(frozen=True)
class Clipping(RoundStep):
    tells_clients_apart = False

    section: str  # of the experiment. It names the step's entries in the uploads and the broadcast
    first_bound: float
    quantile: float | None = None  # None for a fixed bound
    expected: int | None = None  # the count that b is a share of. By default, the round's own
    count_noise: float = 0.0  # the deviation of the noise on Σ b_i
    seed: int = 0

    @property
    def key(self) -> str:
        return f"rayfl.{self.section}.clip"

    def bound(self, broadcast: State) -> float:
        return self.first_bound if self.quantile is None else float(broadcast[self.key])

    def start(self, server: Server) -> None:
        if self.quantile is not None:
            server.broadcast[self.key] = self.first_bound

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        bound = self.bound(client.received)
        norm = clip_in_place(update_of(uploads), bound)
        if self.quantile is None:
            return uploads
        # Centred, so that one client more or less moves the sum by only a half.
        centred = (norm <= bound).float() - 0.5
        return uploads | {self.key: Upload("sum", {"within": centred}, declared_bytes=1)}

    def on_server(self, server: Server) -> None:
        if self.quantile is None:
            return
        centred = float(server.received.pop(self.key, {"within": 0})["within"])
        noise = self.count_noise * generator(self.seed, self.key, server.round).standard_normal()
        share = 0.5 + (centred + noise) / (self.expected or len(server.participants))
        bound = server.log[f"{self.section}_clip"] = self.bound(server.broadcast)
        server.broadcast[self.key] = bound * math.exp(-_RATE * (share - self.quantile))

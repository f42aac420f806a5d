"""An experiment's `privacy`: differential privacy for all of one client's data.

Central: McMahan et al., "Learning Differentially Private Recurrent Language Models", ICLR 2018. Each client
joins a round with chance m / N, and clips its update to C. The server takes (Σ Δ_i + N(0, σ²C²)) / m, however
many came.

Local: each client adds N(0, σ²(2C)²) to its own clipped update, since two such updates may be 2C apart.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.options import Options, refuse_unused_keys
from rayfl.core.randomness import generator
from rayfl.core.server import Server
from rayfl.core.tensors import Tensors
from rayfl.simulation.accounting import Spending, noise_for
from rayfl.simulation.clipping import Clipping, ClipSetting
from rayfl.simulation.updates import UPDATE, VECTOR, RoundStep, Uploads, VectorLayout, update_of
from rayfl.storage.run_state import RunState

_CLIENTS_FOR_EACH_COUNT_NOISE = 20


class Privacy(Options):
    mode: Literal["central", "local"] = "central"
    clip: ClipSetting = 1.0
    epsilon: PositiveFloat | None = None
    noise_multiplier: NonNegativeFloat | None = None
    delta: float = Field(1e-5, gt=0, lt=1)
    quantile: float = Field(0.5, gt=0, lt=1)  # of the updates' norms, that an adaptive bound follows
    first_clip: PositiveFloat = 0.1  # where it starts
    # A larger deployment, whose noise the run imitates: its clients in a round, and in all.
    noise_cohort: PositiveInt | None = None
    population: PositiveInt | None = None

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise InputError("give either epsilon or noise_multiplier, as in {clip: 1.0, epsilon: 4}")
        if self.delta < 1e-30:
            raise InputError("delta is below 1e-30, which the accountant cannot resolve")
        if self.noise_multiplier and self.noise_multiplier < 1e-6:
            raise InputError("noise_multiplier is below 1e-6. For no noise, set it to 0.")
        if self.clip != "adaptive":
            refuse_unused_keys(self, ("quantile", "first_clip"), "unless clip is adaptive")
        if self.mode == "local":
            refuse_unused_keys(self, ("noise_cohort", "population"), "in local mode")
            if self.clip == "adaptive":
                raise InputError(
                    "an adaptive clip tells the server about each update's norm, with no local noise. "
                    "Give clip a number, or use mode: central."
                )
        if (self.noise_cohort is None) != (self.population is None):
            raise InputError("noise_cohort and population describe one deployment. Give both, or neither.")
        if self.noise_cohort and self.population and self.noise_cohort > self.population:
            raise InputError("noise_cohort cannot be larger than population")
        return self

    def central_steps(
        self, layout: VectorLayout, seed: int, rounds: int, expected: int, clients: int
    ) -> tuple[Clipping, "CentralNoise"]:
        """`expected` of the `clients` join a round, on average."""
        cohort = self.noise_cohort or expected
        if cohort < expected:
            raise InputError(
                f"privacy.noise_cohort is {cohort}, but the run's own rounds have {expected} clients. "
                "Raise it, or remove it."
            )
        noise, spending = self._accounted(cohort / (self.population or clients), rounds)
        on_updates, clipping = noise, Clipping("privacy", self.first_clip)
        if self.clip != "adaptive":
            clipping = replace(clipping, first_bound=self.clip)
        else:
            on_count = cohort / _CLIENTS_FOR_EACH_COUNT_NOISE if noise else 0
            on_updates = _noise_beside_the_count(noise, on_count)
            count_noise = on_count * expected / cohort
            clipping = Clipping("privacy", self.first_clip, self.quantile, expected, count_noise, seed)
        added = on_updates * expected / cohort
        return clipping, CentralNoise(clipping, noise, spending, layout, seed, added, expected)

    def local_steps(self, most_visits: int) -> tuple[Clipping, "LocalNoise"]:
        assert self.clip != "adaptive"
        clipping = Clipping("privacy", self.clip)
        return clipping, LocalNoise(clipping, *self._accounted(1.0, most_visits))

    def _accounted(self, rate: float, rounds: int) -> tuple[float, Spending | None]:
        noise = self.noise_multiplier or 0.0
        if self.epsilon is not None:
            noise = noise_for(self.epsilon, rate, max(rounds, 1), self.delta)
        return noise, Spending.of(noise, rate, rounds, self.delta) if noise else None


def _noise_beside_the_count(noise: float, on_count: float) -> float:
    """The updates' multiplier, such that they and the count together cost what `noise` alone would."""
    if not noise:
        return 0.0
    if noise >= 2 * on_count:
        least = int(noise * _CLIENTS_FOR_EACH_COUNT_NOISE / 2) + 1
        raise InputError(
            f"privacy.clip: with a noise multiplier of {noise:g}, an adaptive clip needs at least {least} "
            "clients in a round, or its count alone would spend all of ε. Give clip a number, or raise "
            "privacy.epsilon."
        )
    return float((noise**-2 - (2 * on_count) ** -2) ** -0.5)


def shared_statistics_error(buffer: str) -> InputError:
    return InputError(
        f"privacy: the clients share {buffer}. Such statistics describe their data, and ε would not cover "
        "them. Use a model with group or layer normalization, or keep BatchNorm private with fedbn."
    )


@dataclass(frozen=True)
class PrivacyNoise(RoundStep):
    clipping: Clipping
    multiplier: float  # as the accountant takes it
    spending: Spending | None  # None without noise

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        covered, sent = (UPDATE, self.clipping.key, "weights"), uploads["weights"]
        if further := [key for key, one in uploads.items() if key not in covered and one.tensors]:
            raise InputError(
                f"privacy: in round {client.round} the algorithm uploads {further[0]!r}, which is neither "
                "clipped nor noised, so ε would not cover it. Choose an algorithm that uploads only weights."
            )
        if not sent.tensors:
            return uploads
        for name, buffer in sent.tensors.items():
            if name not in start or not buffer.equal(start[name]):
                raise shared_statistics_error(name)
        # They are constants. Their mean could still round differently with the number of clients.
        return uploads | {"weights": replace(sent, tensors={}, declared_bytes=sent.size_in_bytes())}

    def _columns_after(self, releases: int) -> dict[str, float]:
        if self.spending is None:
            return {}
        return {"epsilon": self.spending.after(releases), "noise_multiplier": self.multiplier}


@dataclass(frozen=True)
class CentralNoise(PrivacyNoise):
    acts_without_updates = True  # or an unchanged model would show that no one came
    tells_clients_apart = False

    layout: VectorLayout
    seed: int
    added: float  # the deviation of the noise on the sum, over the clipping norm
    expected: int

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        return super().on_client(client, uploads, start) | {UPDATE: replace(uploads[UPDATE], kind="sum")}

    def on_server(self, server: Server) -> None:
        noise = generator(self.seed, "privacy", server.round).standard_normal(self.layout.size, np.float32)
        deviation = self.added * self.clipping.bound(server.broadcast)
        total = torch.from_numpy(noise).to(self.layout.dtype) * deviation
        if UPDATE in server.received:
            total += server.received[UPDATE][VECTOR]
        server.received[UPDATE] = {VECTOR: total.div_(self.expected)}

    def columns(self, state: RunState) -> dict[str, float]:
        return self._columns_after(state.round)


@dataclass(frozen=True)
class LocalNoise(PrivacyNoise):
    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        vector = update_of(uploads)
        noise = torch.randn(len(vector), generator=client.generator("rayfl.privacy"))
        vector.add_(noise.to(vector), alpha=self.multiplier * 2 * self.clipping.first_bound)
        return super().on_client(client, uploads, start)

    def columns(self, state: RunState) -> dict[str, float]:
        """Of the client that has taken part most often."""
        return self._columns_after(int(state.visits.max()))

"""The ε of a Poisson-sampled Gaussian mechanism, over many rounds. Opacus does the accounting.

It composes privacy loss distributions numerically: Gopi et al., "Numerical Composition of Differential
Privacy", NeurIPS 2021. Its own `PRVAccountant` spends most of a call on choosing the grid, so the grid is
chosen here by the same rule, from whole Rényi orders.
"""

import logging
import math
import warnings
from dataclasses import dataclass
from functools import cache, lru_cache
from types import ModuleType

import numpy as np

from rayfl.core.errors import InputError

_ORDERS = [*range(2, 33), 40, 48, 64, 96, 128, 256, 512, 1024]
_ERROR = 0.004  # in ε, or less where ε is small. It is added, so that ε is an upper bound
_MOST_POINTS = 2**19
_LEAST_NOISE, _MOST_NOISE = 2.0**-6, 2.0**16


@cache
def _opacus() -> tuple[ModuleType, ModuleType]:
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        from opacus.accountants.analysis import prv, rdp
    except ImportError as error:
        raise InputError(f"privacy needs Opacus ({error}). Run: pip install 'rayfl[privacy]'") from error
    finally:  # importing it configures the whole program's logging
        root.handlers[:] = handlers
        root.setLevel(level)
    return prv, rdp


@lru_cache(4096)
def epsilon_of(noise: float, rate: float, rounds: int, delta: float) -> float:
    """An upper bound. `noise` is the deviation over the sensitivity, and `rate` a client's chance to join."""
    if not rounds:
        return 0.0
    if rate == 1:  # Gaussians compose exactly
        noise, rounds = noise / math.sqrt(rounds), 1
    prv, rdp = _opacus()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        renyi = rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS)

        def by_renyi(rounds: int, delta: float) -> float:
            return float(rdp.get_privacy_spent(orders=_ORDERS, rdp=rounds * renyi, delta=delta)[0])

        loose, delta_error = by_renyi(rounds, delta), delta / 1000
        reach = 3 + max(by_renyi(rounds, delta_error / 4), by_renyi(1, delta_error / (8 * rounds)))
        steps_in_error = math.sqrt(rounds * math.log(12 / delta_error) / 2)
        error = max(min(_ERROR, loose / 200), 2 * reach * steps_in_error / _MOST_POINTS)
        try:
            domain = prv.Domain.create_aligned(-reach, reach, error / steps_in_error)
            loss = prv.PoissonSubsampledGaussianPRV(rate, noise)
            one = prv.discretize(prv.TruncatedPrivacyRandomVariable(loss, domain.t_min, domain.t_max), domain)
            tight = prv.compose_heterogeneous([one], [rounds]).compute_epsilon(delta, delta_error, error)[2]
        except (ValueError, RuntimeError, ArithmeticError):  # δ or the noise is too small for the grid
            tight = loose
    return max(float(tight if tight < loose else loose), 0.0)


@lru_cache(256)
def noise_for(epsilon: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise, to four digits, that spends at most `epsilon`."""
    from scipy.optimize import brentq  # a slow import, which most runs never need

    def excess(noise: float) -> float:
        return epsilon_of(noise, rate, rounds, delta) - epsilon

    high = 1.0
    while excess(high) > 0:
        if (high := 2 * high) > _MOST_NOISE:
            raise InputError(f"privacy.epsilon: no noise can be shown to give {epsilon:g}. Raise it.")
    while excess(high / 2) <= 0:
        if (high := high / 2) < _LEAST_NOISE:
            raise InputError(f"privacy.epsilon: {epsilon:g} takes almost no noise. Lower it.")
    found = brentq(excess, high / 2, high, rtol=1e-4)
    digits = 3 - math.floor(math.log10(found))
    noise = round(found, digits)
    while excess(noise) > 0:
        noise = round(noise + 10.0**-digits, digits)
    return float(noise)


@dataclass(frozen=True)
class Spending:
    """ε after any number of rounds. The accountant is too slow to ask in each, so most are interpolated."""

    noise: float
    rate: float
    delta: float
    rounds: tuple[int, ...]
    epsilons: tuple[float, ...]

    @classmethod
    def of(cls, noise: float, rate: float, most_rounds: int, delta: float) -> "Spending":
        """It is exact at `most_rounds`, and at the whole numbers nearest to the powers of √2."""
        powers = (round(2 ** (half / 2)) for half in range(2 * most_rounds.bit_length()))
        rounds = sorted({max(most_rounds, 1), *(one for one in powers if one < most_rounds)})
        epsilons = np.array([epsilon_of(noise, rate, one, delta) for one in rounds])
        # A bound for more rounds holds for fewer too.
        rising = np.minimum.accumulate(epsilons[::-1])[::-1]
        return cls(noise, rate, delta, tuple(rounds), tuple(rising.tolist()))

    def after(self, rounds: int) -> float:
        if not rounds:
            return 0.0
        if rounds > self.rounds[-1]:  # a user's sampler may make up for the visits of excluded clients
            return epsilon_of(self.noise, self.rate, rounds, self.delta)
        if rounds in self.rounds:
            return self.epsilons[self.rounds.index(rounds)]
        logs = np.log(self.rounds), np.log(np.maximum(self.epsilons, 1e-12))
        return math.exp(np.interp(math.log(rounds), *logs))

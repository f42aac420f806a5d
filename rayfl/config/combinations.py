"""Refuses the sections that act on the rounds where they contradict each other."""

from typing import TYPE_CHECKING

from rayfl.core.errors import InputError
from rayfl.core.methods import ExchangingPersonalizer
from rayfl.simulation.attacks import InformedAttack
from rayfl.simulation.robust_rules import ClippedMean, Mean, RobustRule
from rayfl.simulation.sampling_rules import PoissonSampling, PowerOfChoice, UniformSampling

if TYPE_CHECKING:
    from rayfl.config.schema import Experiment


def sections_in_use(experiment: "Experiment") -> list[str]:
    """Those of them that are switched on."""
    is_on = {
        "privacy": experiment.privacy,
        "compression": experiment.compression,
        "aggregation": type(experiment.aggregation) is not Mean,
        "attack": experiment.attack,
        "asynchronous": experiment.asynchronous,
        "clock": experiment.clock,
        "sampler": type(experiment.sampler) is not UniformSampling,
    }
    return [section for section, value in is_on.items() if value]


def check_combination(experiment: "Experiment") -> None:
    if experiment.algorithm.pools_data and (sections := sections_in_use(experiment)):
        raise InputError(
            f"{sections[0]}: {experiment.algorithm.title} pools the data, so it has no clients' updates. "
            f"Set {sections[0]}: null for it."
        )
    if experiment.privacy and isinstance(experiment.sampler, PowerOfChoice):
        raise InputError(
            "privacy: power_of_choice selects by the clients' losses, which ε does not cover. "
            "Use sampler: poisson."
        )
    for method in experiment.personalize:
        if experiment.privacy and isinstance(method, ExchangingPersonalizer):
            raise InputError(
                f"privacy: under {method.title}, clients upload more than their updates, which ε does not "
                "cover. Use another personalizer, such as lp."
            )
    if experiment.has_central_privacy and (problem := _against_central_privacy(experiment)):
        raise InputError(f"privacy: {problem}, or use privacy.mode: local.")
    if experiment.asynchronous and (problem := _against_asynchrony(experiment)):
        raise InputError(f"asynchronous: {problem}.")


def _against_central_privacy(experiment: "Experiment") -> str | None:
    rule, attack = experiment.aggregation, experiment.attack
    if experiment.asynchronous:
        return "ε needs Poisson sampling, but asynchronous rounds take whoever is first. Remove asynchronous"
    if type(experiment.sampler) is not PoissonSampling:
        return (
            f"ε holds only if each client joins a round by itself, which is not so with the sampler "
            f"{experiment.sampler.title}. Use sampler: poisson"
        )
    if experiment.clock and experiment.clock.over_select > 1:
        return (
            "with clock.over_select, one client can push another out of a round, which ε does not cover. "
            "Use clock.deadline"
        )
    if experiment.compression:
        return "compression can lengthen an update after it was clipped, so ε would not hold. Remove it"
    if isinstance(rule, RobustRule):
        return f"the noise is sized for a sum, and one client can move {rule.title} further. Use the mean"
    if isinstance(rule, ClippedMean) and rule.clip == "adaptive":
        return (
            "the norm of clipped_mean adapts to the updates with no noise. Use the mean, since privacy "
            "clips them anyway"
        )
    if isinstance(attack, InformedAttack):
        return (
            f"the attack {attack.title} reads the honest clients' updates before any noise, which ε does not "
            "cover. Use another attack"
        )
    return None


def _against_asynchrony(experiment: "Experiment") -> str | None:
    clock, rule, attack = experiment.clock, experiment.aggregation, experiment.attack
    if clock and (clock.deadline is not None or clock.over_select > 1):
        return "the server waits for no one. Remove clock.deadline and clock.over_select"
    if type(experiment.sampler) is not UniformSampling:
        return f"idle clients are drawn uniformly. Remove the sampler {experiment.sampler.title}"
    if not experiment.conditions.are_ideal:
        return "conditions describe synchronous rounds. Remove them, and let the clock make clients slow"
    if isinstance(rule, RobustRule):
        return f"{rule.title} compares updates of one model, but these have different lags. Use clipped_mean"
    if isinstance(attack, InformedAttack):
        return f"the attack {attack.title} needs updates that arrive after its own. Use another attack"
    return None

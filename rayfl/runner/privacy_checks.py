"""Refuses an algorithm that would leak what ε does not cover, and says what ε stands for."""

from collections.abc import Iterator

from rayfl.config.schema import Experiment
from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.core.uploads import Upload
from rayfl.simulation.job import Job
from rayfl.simulation.privacy import PrivacyNoise, shared_statistics_error

_OTHER_ALGORITHM = "Choose an algorithm that uploads only weights, such as fedavg, fedprox, fedper or ditto."


def check_private_uploads(job: Job, uploads: dict[str, Upload]) -> None:
    """`uploads` are one client's, as the algorithm has made them."""
    algorithm, weights = job.algorithm, uploads["weights"]
    if further := [key for key in uploads if key != "weights"]:
        raise InputError(
            f"privacy: {algorithm.title} also uploads {' and '.join(map(repr, further))}, with no clipping "
            f"or noise, so ε would not cover it. {_OTHER_ALGORITHM}"
        )
    if algorithm.has_hook("conclude_server"):
        raise InputError(
            f"privacy: the clients of {algorithm.title} upload again after the last round, with no clipping "
            f"or noise, so ε would not cover that. {_OTHER_ALGORITHM}"
        )
    if isinstance(weights.weight, dict):
        raise InputError(
            f"privacy: each client of {algorithm.title} uploads a mask with its weights, and ε would not "
            f"cover the mask. {_OTHER_ALGORITHM}"
        )
    sent = weights.formed()
    for name in job.network.layout.buffers():
        if name in sent and (name in job.network.survey.changing or not sent[name].equal(job.initial[name])):
            raise shared_statistics_error(name)
    if weights.weight != 1:
        has_option = "weighting" in type(algorithm).model_fields
        fix = "Set algorithm.weighting: uniform" if has_option else "Give it a method `weight` that returns 1"
        raise InputError(
            f"privacy: {algorithm.title} weighs a client by its samples, so a large client would count for "
            f"more than the noise hides. {fix}."
        )


def privacy_notices(experiment: Experiment, job: Job, noise: PrivacyNoise) -> Iterator[str]:
    privacy = experiment.privacy
    assert privacy
    if noise.spending is None:
        yield Caution("privacy.noise_multiplier is 0. Updates are clipped, but there is no ε.")
        return
    yield (
        f"The noise multiplier is {noise.multiplier:g}, which spends ε = {noise.spending.epsilons[-1]:.3g} "
        f"at δ = {privacy.delta:g} by round {max(job.rounds, 1)}. The noise is seeded, so it protects no "
        "real data."
    )
    clients = privacy.population or len(job.sampler.eligible)
    if privacy.delta * clients >= 1:
        yield Caution(
            f"privacy.delta is {privacy.delta:g}. With {clients:,} clients, that would allow publishing some "
            f"client's data. Choose one well below {1 / clients:.1g}."
        )
    if experiment.early_stopping:
        yield "early_stopping chooses a round by the clients' validation data, which ε does not cover."
    if experiment.init:
        yield "ε does not cover the data that the weights of init were trained on."

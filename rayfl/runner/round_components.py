"""Puts the components that an experiment asks for on the seams of the job's rounds.

On a client the order is: train, fault, clip, local noise, compress, the server's clip, the discount for lag.
The server then combines the updates, adds central noise, and hands the result to the algorithm.
"""

import hashlib
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from rayfl.config.combinations import sections_in_use
from rayfl.config.schema import Experiment
from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.core.uploads import Upload
from rayfl.data.dataset import Array
from rayfl.data.speed_table import read_speeds
from rayfl.runner.privacy_checks import check_private_uploads, privacy_notices
from rayfl.runner.stage_errors import StageError, as_error, rehearsed_stage
from rayfl.simulation.aggregation import UpdateStep
from rayfl.simulation.asynchronous import AsynchronousSampler
from rayfl.simulation.attacks import Fault, InformedAttack, UpdateAttack
from rayfl.simulation.clock import TICKS, ClientTiming, SimulatedClock, TimedSampler
from rayfl.simulation.collecting import CollectingAggregator
from rayfl.simulation.compression import Compression
from rayfl.simulation.job import Job
from rayfl.simulation.participation import Sampler
from rayfl.simulation.privacy import Privacy, PrivacyNoise
from rayfl.simulation.robust_rules import ClippedMean, RobustRule
from rayfl.simulation.rounds import first_state
from rayfl.simulation.sampling_rules import PowerOfChoice, RuleSampler
from rayfl.simulation.updates import Differences, VectorLayout
from rayfl.simulation.upload_probe import ProbedRound, probe_round

_MOST_SECONDS = 2**62 / TICKS


@dataclass
class RoundComponents:
    job: Job
    notices: list[str] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)  # hashes of the files that they have read
    marks: dict[str, str] = field(default_factory=dict)  # for the build record


def with_round_components(experiment: Experiment, job: Job) -> RoundComponents:
    built = RoundComponents(job)
    if not (sections := sections_in_use(experiment)):
        return built
    on_updates = [section for section in sections if section not in ("clock", "sampler")]
    if "attack" in on_updates and not isinstance(experiment.attack, UpdateAttack | InformedAttack):
        on_updates.remove("attack")
    layout = _vector_layout(experiment, built, on_updates) if on_updates else None
    if layout:
        # The clock needs the bytes of an upload, and local noise needs the clock's schedule.
        built.job = replace(job, update_steps=_steps(experiment, job, layout, ()))
    sampler = _sampler(experiment, built)
    built.job = job = replace(built.job, sampler=sampler)
    if layout is None:
        return built

    if experiment.privacy:
        of_privacy = _privacy_steps(experiment.privacy, job, layout)
        built.job = replace(job, update_steps=_steps(experiment, job, layout, of_privacy))
        built.notices += privacy_notices(experiment, job, of_privacy[1])
        built.marks["privacy: the noise multiplier that the accountant gives"] = repr(
            of_privacy[1].multiplier
        )
    _add_aggregator(experiment, built, layout)
    return built


def _probed(job: Job) -> ProbedRound:
    try:
        with rehearsed_stage(job.algorithm.title):
            return probe_round(job)
    except StageError as failure:
        raise as_error(failure) from failure.error


def _vector_layout(
    experiment: Experiment, built: RoundComponents, sections: list[str]
) -> VectorLayout | None:
    """None for an algorithm that uploads nothing."""
    job, title = built.job, built.job.algorithm.title
    uploads = _probed(job).uploads
    sent = uploads["weights"].formed()
    further = [key for key in uploads if key != "weights"]
    if not (sent or further or job.algorithm.has_hook("conclude_server")):
        built.notices.append(f"{title} uploads nothing, so there is no update for {' or '.join(sections)}.")
        return None
    if experiment.privacy:
        check_private_uploads(job, uploads)
    names = [name for name in job.network.layout.parameters() if name in sent]
    if not names or isinstance(uploads["weights"].weight, dict):
        form = "masks the weights that it uploads" if names else "sends its update in a form of its own"
        raise InputError(
            f"{sections[0]}: {title} {form}, but {sections[0]} needs the plain weights. "
            f"Choose another algorithm, or set {sections[0]}: null."
        )
    _check_further_uploads(experiment, built, {key: uploads[key] for key in further})
    if _weighs_equally(experiment) and uploads["weights"].weight != 1:
        built.notices.append(f"Every update counts equally here, so the weighting of {title} is not used.")
    dtype = reduce(torch.promote_types, (sent[name].dtype for name in names), torch.float32)
    return VectorLayout({name: tuple(sent[name].shape) for name in names}, dtype)


def _check_further_uploads(
    experiment: Experiment, built: RoundComponents, further: dict[str, Upload]
) -> None:
    title, keys = built.job.algorithm.title, " and ".join(map(repr, further))
    if experiment.asynchronous and any(upload.kind == "each" for upload in further.values()):
        raise InputError(
            f"asynchronous: {title} takes one upload from each client, but a client may arrive twice in one "
            "step. Choose another algorithm."
        )
    if further and experiment.compression:
        built.notices.append(f"{title} also uploads {keys}, which is not compressed.")
    if further and (experiment.attack or isinstance(experiment.aggregation, RobustRule | ClippedMean)):
        text = (
            f"{title} also uploads {keys}. attack and aggregation act only on the weights, and not on that."
        )
        built.notices.append(Caution(text))


def _weighs_equally(experiment: Experiment) -> bool:
    is_robust = isinstance(experiment.aggregation, RobustRule | ClippedMean)
    return bool(experiment.privacy or experiment.asynchronous or is_robust)


def _steps(
    experiment: Experiment, job: Job, layout: VectorLayout, of_privacy: tuple[UpdateStep, ...]
) -> tuple[UpdateStep, ...]:
    parameters = frozenset(job.network.layout.parameters())
    steps: list[UpdateStep] = [Differences(layout, parameters, _weighs_equally(experiment))]
    if isinstance(experiment.attack, UpdateAttack):
        steps.append(Fault(experiment.attack, frozenset(job.faulty.tolist())))
    steps += of_privacy
    if experiment.compression:
        steps.append(Compression(experiment.compression, layout))
    if isinstance(experiment.aggregation, ClippedMean):
        steps.append(experiment.aggregation.step())
    if experiment.asynchronous:
        steps.append(experiment.asynchronous.step(layout))
    return tuple(steps)


def _privacy_steps(privacy: Privacy, job: Job, layout: VectorLayout) -> tuple[UpdateStep, PrivacyNoise]:
    if privacy.mode == "central":
        return privacy.central_steps(
            layout, job.seed, job.rounds, job.participants, len(job.sampler.eligible)
        )
    return privacy.local_steps(_most_visits(job))


def _most_visits(job: Job) -> int:
    """Of any client in the whole run. Under privacy no sampler sees a loss, so this is known beforehand."""

    def no_losses(clients: Array, samples: int | None) -> Array:
        raise AssertionError("the sampler hides the losses")

    state = first_state(job)
    while state.round < job.rounds:
        selection = job.sampler.select(state, no_losses)
        state.round, state.schedule = state.round + 1, selection.schedule
        state.note_visits(selection.participants)
    return int(state.visits.max())


def _add_aggregator(experiment: Experiment, built: RoundComponents, layout: VectorLayout) -> None:
    rule, job = experiment.aggregation, built.job
    attack = experiment.attack if isinstance(experiment.attack, InformedAttack) else None
    count = job.participants
    if isinstance(rule, RobustRule):
        if count < (least := 2 * (rule.faulty or 0) + rule.spare):
            raise InputError(
                f"aggregation: {rule.title} needs at least {least} clients in a round"
                + (f" to withstand {rule.faulty} faulty ones" if rule.faulty else "")
                + f", but a round has {count}. Raise clients_per_round"
                + (", or lower aggregation.faulty." if rule.faulty else ".")
            )
        who = rule.title
    elif attack:
        who = f"The attack {attack.title}"
    else:
        return
    aggregator = CollectingAggregator(layout, rule, attack, frozenset(job.faulty.tolist()))
    built.job = replace(job, aggregator=aggregator)
    built.notices.append(
        f"{who} needs every update at once. For {count:,} clients, that takes about "
        f"{decimal(aggregator.held_bytes(count))} of the driver's memory."
    )


def _sampler(experiment: Experiment, built: RoundComponents) -> Sampler:
    job, rule, method = built.job, experiment.sampler, experiment.asynchronous
    common = {one.name: getattr(job.sampler, one.name) for one in fields(Sampler)}
    clients = len(job.sampler.eligible)
    if (
        isinstance(rule, PowerOfChoice)
        and rule.candidates
        and not job.participants <= rule.candidates <= clients
    ):
        raise InputError(
            f"sampler.candidates is {rule.candidates}. It must lie between the {job.participants} clients of "
            f"a round and the {clients} that have training data."
        )
    if isinstance(rule, PowerOfChoice) and job.participants == clients:
        raise InputError("sampler: every client takes part, so there is no choice. Set clients_per_round.")
    if method:
        concurrency = method.concurrency or experiment.participants(clients)
        if concurrency > clients:
            raise InputError(
                f"asynchronous.concurrency is {concurrency}, but only {clients} clients have training data"
            )
        if method.concurrency and (experiment.clients_per_round or experiment.participation):
            key = "participation" if experiment.participation else "clients_per_round"
            built.notices.append(f"asynchronous.concurrency takes the place of {key}.")
        timing = _timing(experiment.clock or SimulatedClock(), built)
        return AsynchronousSampler(**common, concurrency=concurrency, timing=timing)
    common |= {"rule": rule, "hides_losses": experiment.privacy is not None}
    if experiment.clock:
        if experiment.clock.over_select > 1 and job.participants == clients:
            raise InputError("clock.over_select: every client takes part already. Set clients_per_round.")
        return TimedSampler(**common, clock=experiment.clock, timing=_timing(experiment.clock, built))
    return RuleSampler(**common) if "sampler" in sections_in_use(experiment) else job.sampler


def _timing(clock: SimulatedClock, built: RoundComponents) -> ClientTiming:
    job, eligible = built.job, built.job.sampler.eligible
    if clock.table is None:
        seconds, bandwidth = clock.drawn_speeds(job.seed, job.federation.clients)
    else:
        seconds, bandwidth, notices = read_speeds(Path(clock.table), job.federation.names, eligible)
        used = np.stack([seconds, bandwidth])[:, np.sort(eligible)]
        built.inputs["clock.table"] = hashlib.sha256(used.tobytes()).hexdigest()
        built.notices += notices
    probed = _probed(job)
    bytes_up = sum(upload.size_in_bytes() for upload in probed.uploads.values())
    timing = ClientTiming(seconds, bandwidth, probed.passes, bytes_up)

    samples, bytes_down = (
        probed.passes * job.federation.train.sizes(eligible),
        first_state(job).broadcast.nbytes,
    )
    with np.errstate(over="ignore"):
        visits = timing.seconds(eligible, samples, bytes_down + bytes_up)
    if visits.max() * max(job.rounds, 1) * job.participants > _MOST_SECONDS:
        raise InputError(
            f"clock: the slowest client would take {visits.max():.3g} s for a round. Check the units."
        )
    if clock.deadline is not None:
        late = np.count_nonzero(np.rint(TICKS * visits) > round(TICKS * clock.deadline))
        times = (
            f"The fastest client takes {visits.min():.3g} s, and the median one {np.median(visits):.3g} s."
        )
        if late == len(visits) and not job.sampler.conditions.stragglers:
            raise InputError(f"clock.deadline: no client can finish in {clock.deadline:g} s. {times}")
        if late:
            text = (
                f"{late:,} of {len(visits):,} clients cannot do a whole round within clock.deadline. {times}"
            )
            built.notices.append(Caution(text))
    return timing

"""Runs the checks in turn, and says what each found."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from rayfl.checking.checks import Checks, SkippedError
from rayfl.checking.dry_run import DryRun, SmallExperiment
from rayfl.checking.on_gpu import on_gpu
from rayfl.config.reading import ExperimentLike, read_experiment
from rayfl.core.errors import InputError, RunError, failures_as_run_errors
from rayfl.core.notices import announcements_to
from rayfl.report.terminal import Display


class Verdict(NamedTuple):
    check: str
    status: Literal["passed", "FAILED", "skipped"]
    reason: str = ""


def check(
    experiment: ExperimentLike, overrides: Mapping[str, Any], reduces_to: str | None, when: Mapping[str, Any]
) -> None:
    if when and not reduces_to:
        raise InputError("--when gives the settings for --reduces-to, so it needs that too")
    display, failed = Display(quiet=False), []
    with failures_as_run_errors(), announcements_to(display.notice):
        small = SmallExperiment(read_experiment(experiment, overrides))
        display.line("Check", "on a small copy of the experiment")
        display.introduce(prepared := small.prepare())
        DryRun(prepared).run_until().outcome()  # a method that cannot run at all gets just its own error
    display.line("", "")
    for verdict in verdicts(small, reduces_to, when):
        display.line(verdict.status, ": ".join(filter(None, (verdict.check, verdict.reason))))
        if verdict.status == "FAILED":
            failed.append(verdict.check)
    if failed:
        raise RunError(f"these checks failed: {'; '.join(failed)}")


def verdicts(small: SmallExperiment, reduces_to: str | None, when: Mapping[str, Any]) -> Iterator[Verdict]:
    checks = Checks(small)
    listed: dict[str, Callable[[], str | None]] = {
        "A second run": checks.repeats,
        "State on self": checks.state_on_self,
        "Client order": checks.client_order,
        "Actor count": checks.actor_count,
        "Resume": checks.resume,
        "The engines": checks.engines,
        "Samples apart": checks.samples_apart,
        "The server learns": checks.server_learns,
        "Tiny clients": checks.tiny_clients,
        "BatchNorm": checks.batch_norm,
        "Every option matters": checks.options,
    }
    if reduces_to:
        listed[f"Reduces to {reduces_to}"] = partial(checks.reduces_to, reduces_to, when)
    listed["On a GPU"] = partial(on_gpu, small.experiment)
    listed["On Ray"] = checks.on_ray
    for title, one in listed.items():
        try:
            with failures_as_run_errors():
                try:
                    fault = one()
                except SkippedError as reason:
                    yield Verdict(title, "skipped", str(reason))
                    continue
        except RunError as error:
            fault = str(error)
        yield Verdict(title, "FAILED" if fault else "passed", fault or "")

"""The check that a method runs on a GPU. Without one, it uses the stand-in, which needs a new process."""

import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from rayfl.checking.checks import SkippedError, difference, draws_random_numbers
from rayfl.checking.dry_run import DryRun, SmallExperiment
from rayfl.config.reading import read_experiment
from rayfl.config.schema import Experiment
from rayfl.core.errors import RunError, failures_as_run_errors
from rayfl.simulation.devices import gpu_count

_PURE = "A PureLoss must take all that differs between clients from `own`, and have no side effect."
# By a part of PyTorch's message.
_ADVICE = {
    "same device": "Make a new tensor with device=client.device, or in a model with device=x.device.",
    "generator": "client.generator is on the CPU. Draw there, and move the result with .to(client.device).",
    "to numpy": "Call .cpu() before .numpy().",
    "vmap": _PURE,
    "functorch": _PURE,
}


def on_gpu(experiment: Experiment) -> str | None:
    if experiment.runtime.gpus_per_actor == 0:
        raise SkippedError("runtime.gpus_per_actor is 0")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_fault, experiment.to_dict()).result()
        except BrokenProcessPool as error:
            raise SkippedError("the process with the device has crashed") from error


def _fault(settings: dict[str, Any]) -> str | None:
    is_real = bool(gpu_count())
    if not is_real:
        from rayfl.checking import stand_in

        if not stand_in.is_supported():
            raise SkippedError("there is no GPU, and rayfl's stand-in for one needs PyTorch 2.10")
        stand_in.install()
    try:
        with failures_as_run_errors():
            return _disagreement(SmallExperiment(read_experiment(settings)))
    except RunError as error:
        cause = str(error.__cause__ or error)
        if not is_real and isinstance(error.__cause__, NotImplementedError) and "backend" in cause:
            raise SkippedError(
                f"rayfl's stand-in for a GPU lacks an operator. {cause.split('. ')[0]}"
            ) from None
        advice = next((f"{text} " for words, text in _ADVICE.items() if words in cause), "")
        return f"{advice}On {'the GPU' if is_real else 'a stand-in for a GPU'} it fails:\n{_in_short(error)}"


def _in_short(error: RunError) -> str:
    """The lines of the user's own code that led to it, and its message."""
    if (cause := error.__cause__) is None:
        return str(error)
    libraries = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], *torch.__path__))
    frames = [
        one for one in traceback.extract_tb(cause.__traceback__) if not one.filename.startswith(libraries)
    ]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(cause)]).rstrip()


def _disagreement(small: SmallExperiment) -> str | None:
    there = {"runtime.backend": "local", "runtime.gpus_per_actor": 1}
    fastest = small.prepare(there | {"engine.name": "auto"})
    ours = DryRun(fastest).run_until().outcome()
    if fastest.job.engine.name == "loop":
        return None
    loop = small.prepare(there | {"engine.name": "loop"})
    is_random = draws_random_numbers(loop.job)
    theirs = DryRun(loop).run_until().outcome()
    if is_random or not (name := difference(ours, theirs, 1e-2)):
        return None
    return f"{name} differs between the cohort and loop engines there. {_PURE}"

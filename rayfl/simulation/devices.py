"""Where a worker computes, and the process-wide settings that its results depend on."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from rayfl.core.errors import RunError
from rayfl.core.randomness import seed_of, seed_python, seed_torch, seeded_torch
from rayfl.data.federation import Federation
from rayfl.engine.choice import EngineSettings
from rayfl.simulation.gpu_kernels import gpu_kernels
from rayfl.simulation.job import Job

STAND_IN = "standin"  # the type of the device that rayfl/checking/stand_in makes
_DATA_SHARE = 0.25  # of a worker's part of its GPU's memory


def gpu_count() -> int:
    """Of those that a run uses unasked. Not Apple's, which lacks deterministic kernels for many models."""
    return torch.cuda.device_count() or int(hasattr(torch, STAND_IN))


def uses_gpu_here(gpus_per_actor: float | None) -> bool:
    """For the local backend."""
    return bool(gpu_count() if gpus_per_actor is None else gpus_per_actor)


def pick_device(use_gpu: bool) -> torch.device:
    if use_gpu and hasattr(torch, STAND_IN):
        return torch.device(STAND_IN, 0)
    if use_gpu and torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS is not deterministic
        torch.cuda.init()
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if use_gpu and torch.backends.mps.is_available() else "cpu")


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def placed(federation: Federation, device: torch.device, gpu_share: float) -> Federation:
    """With its samples on the device, if they leave room to train. Either way gives the same bits."""
    if device.type in ("cpu", "mps"):  # Apple's GPU shares the host's memory
        return federation
    module: Any = torch.get_device_module(device)
    room = _DATA_SHARE * gpu_share * module.get_device_properties(device).total_memory
    return federation.on(device) if federation.x.nbytes <= room else federation


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def make_repeatable(job: Job) -> None:
    """Fix the process-wide settings that results depend on."""
    torch.set_num_threads(job.engine.threads)
    seed_torch(seed := seed_of(job.seed, "task"))
    seed_python(seed)


@contextmanager
def repeatable(job: Job) -> Iterator[None]:
    """As `make_repeatable`, but it gives the caller's settings back afterwards."""
    with using_threads(job.engine.threads), seeded_torch(job.seed, "task"):
        yield


@contextmanager
def computing(engine: EngineSettings, device: torch.device) -> Iterator[None]:
    """For one task: the device's kernels as the experiment asks, and its failures in rayfl's terms."""
    try:
        with ExitStack() as stack:
            if device.type != "cpu":
                stack.enter_context(gpu_kernels(engine))
            yield
    except RuntimeError as error:
        text = str(error).partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "can't allocate" in text:
            cohorts = f"{engine.cohort_keys()} or " if engine.name == "cohort" else ""
            sharing = "lower runtime.actors" if device.type == "cpu" else "raise runtime.gpus_per_actor"
            raise RunError(
                f"{describe_device(device)} ran out of memory. To give each client actor more, {sharing}. "
                f"Or lower {cohorts}train.batch_size, which changes the results. ({text})"
            ) from error
        if "does not have a deterministic implementation" in text:
            raise RunError(
                f"{text.partition(',')[0]} on this GPU. Set engine.deterministic: false to run it anyway; "
                "the bits may then differ from run to run."
            ) from error
        raise

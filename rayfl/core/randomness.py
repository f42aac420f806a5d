"""Keyed randomness: each stream is a pure function of what it is for.

A key is the run's seed followed by a purpose, and by the round and client where they apply. No
generator state is ever saved or passed on, so neither a restart nor a schedule can change a draw.
"""

# ruff: noqa: NPY002 (NumPy's global generator is seeded for the user's code)

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

RandomState = tuple[Tensor, ...]  # of torch's global generators: the CPU's, and any other device's

_gpus: set[torch.device] = set()  # that this process has trained on


def seed_of(*key: int | str) -> int:
    text = "\0".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed_of(*key)))


def seed_torch(seed: int) -> None:
    """Seed the global generators, which layers such as dropout draw from."""
    # torch.manual_seed would also queue a call for every accelerator that is not in use.
    torch.default_generator.manual_seed(seed)
    for device in _gpus:
        module: Any = torch.get_device_module(device)
        (module.manual_seed if device.type in ("cuda", "mps") else module.manual_seed_all)(seed)


def seed_also(device: torch.device) -> None:
    """From now on, `seed_torch` reaches this device's generator too."""
    if device.type != "cpu":
        _gpus.add(device)


def random_state_after(seed: int, device: torch.device) -> RandomState:
    """What `seed_torch` would leave."""
    devices = dict.fromkeys([torch.device("cpu"), device])
    return tuple(torch.Generator(one).manual_seed(seed).get_state() for one in devices)


@contextmanager
def drawing_from(states: list[RandomState], position: int, device: torch.device) -> Iterator[None]:
    """The global generators go on from one of these states, which is then brought up to date."""
    on_cpu, *on_gpu = states[position]
    module: Any = torch.get_device_module(device) if on_gpu else None
    torch.set_rng_state(on_cpu)
    for state in on_gpu:
        module.set_rng_state(state, device)
    yield
    states[position] = torch.get_rng_state(), *(module.get_rng_state(device) for _ in on_gpu)


def seed_python(seed: int) -> None:
    """Seed the global generators of Python and NumPy. Only the user's code draws from them."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def global_states() -> tuple[object, ...]:
    """Differs after any draw from a global CPU generator."""
    return torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())


@contextmanager
def seeded_torch(*key: int | str) -> Iterator[None]:
    """Seed the global generators for a block, and give the caller's state back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        seed_torch(seed_of(*key))
        seed_python(seed_of(*key))
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

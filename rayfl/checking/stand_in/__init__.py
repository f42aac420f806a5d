"""A stand-in for a GPU: a second PyTorch device, which computes on the CPU.

Like CUDA, it refuses tensors of two devices in one operation, and operations with no deterministic kernel.
It also counts what would cost time on a GPU. It shows nothing about real kernels' speed, memory or rounding.

It rests on private parts of PyTorch and cannot be removed again, so it needs a process of its own.
"""

from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils import backend_registration

from rayfl.checking.stand_in import generators, imitations, operators
from rayfl.simulation.devices import STAND_IN

_MEMORY_BYTES = 16 * 10**9


class _DeviceModule:
    """What `torch.cuda` is to CUDA."""

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def synchronize(self, device: object = None) -> None:
        pass

    def get_device_properties(self, device: object) -> SimpleNamespace:
        return SimpleNamespace(total_memory=_MEMORY_BYTES)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    def manual_seed_all(self, seed: int) -> None:
        generators.DEFAULT.manual_seed(seed)

    def get_rng_state(self, device: object = None) -> Tensor:
        return generators.DEFAULT.get_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        generators.DEFAULT.set_state(state)


def is_supported() -> bool:
    """Whether this PyTorch can have a device that is written in Python."""
    return hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


@cache
def install() -> None:
    """From now on, rayfl's local backend takes the stand-in for this machine's GPU."""
    backend_registration._setup_privateuseone_for_python_backend(STAND_IN, _DeviceModule())
    torch.autograd.set_multithreading_enabled(False)  # an error in a device's thread would abort the process
    operators.register()
    imitations.register()
    generators.register()

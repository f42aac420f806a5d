"""The stand-in's random generators. They are CPU generators that are set apart for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from rayfl.simulation.devices import STAND_IN

_Native: Any = torch.Generator
DEFAULT = _Native()
_made: dict[int, Any] = {}  # by address, since a kernel may get another Python object for the same one


class _AlsoForTheDevice(type):
    def __call__(cls, device: torch.device | str = "cpu") -> Any:
        if torch.device(device).type != STAND_IN:
            return _Native(device)
        generator = _Native()
        _made[generator._cdata] = generator
        return generator

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Native)


def is_cpu_generator(value: Any) -> bool:
    return isinstance(value, _Native) and value._cdata not in _made


@contextmanager
def drawing_on_device() -> Iterator[None]:
    """CPU kernels that draw from their default generator get the numbers of the device's."""
    own = torch.default_generator.get_state()
    torch.default_generator.set_state(DEFAULT.get_state())
    try:
        yield
    finally:
        DEFAULT.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(own)


def register() -> None:
    """PyTorch cannot make a generator for a device that is written in Python, so its class is replaced."""
    import_module("torch._dynamo")  # whose import needs the real class
    vars(torch)["Generator"] = _AlsoForTheDevice("Generator", (), {})

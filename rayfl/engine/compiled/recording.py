"""Records the operations of PyTorch and the calls of the kernels that some work makes, to make them again.

Every tensor of the work keeps its memory, and a replay writes the new values there. So a replay builds no
graph for autograd, makes no view, and runs none of the work's Python.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rayfl.engine.compiled.operations import Operation, memory_of
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.slots import Bound

K = TypeVar("K")

_READ_VALUES = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__}

_active: ContextVar["Recording | None"] = ContextVar("recording", default=None)


class Recording:
    def __init__(self) -> None:
        self.is_repeatable = True  # unless the work has drawn a random number or read a value in Python
        self._calls: list[Callable[[], object]] = []
        self._memory: set[int] = set()  # that the calls touch

    @contextmanager
    def running(self) -> Iterator[None]:
        with _activated(self), _ValueReads(), _Operations():
            yield

    def replay(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()

    def add(self, call: Callable[[], object], tensors: Iterable[object]) -> None:
        self._calls.append(call)
        self._memory |= memory_of(tensors)

    def touched(self, tensors: Mapping[K, Tensor], results: Iterable[object]) -> dict[K, Tensor]:
        """Those whose memory is that of any call, or of any of the work's `results`."""
        memory = self._memory | memory_of(results)
        return {key: one for key, one in tensors.items() if not memory.isdisjoint(memory_of([one]))}


@contextmanager
def unrecorded() -> Iterator[None]:
    with _activated(None):
        yield


def run_plan(plan: Plan, batches: tuple[int, ...], bound: Bound, first_step: int, part: int = 0) -> None:
    """`plan.run`, which also goes into a recording that is under way."""
    if recording := _active.get():
        with unrecorded():
            call = plan.bind(batches, bound, first_step, part)
            recording.add(call, bound.values())
        call()
    else:
        plan.run(batches, bound, first_step, part)


@contextmanager
def _activated(recording: Recording | None) -> Iterator[None]:
    token = _active.set(recording)
    try:
        yield
    finally:
        _active.reset(token)


class _Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if recording := _active.get():
            operation = Operation.of(func, args, kwargs or {}, result)
            if not operation.can_repeat:
                recording.is_repeatable = False
            elif call := operation.repetition():
                recording.add(call, operation.inputs)
        return result


class _ValueReads(TorchFunctionMode):
    """These are no operations, so `_Operations` does not see them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_VALUES and (recording := _active.get()):
            recording.is_repeatable = False
        return func(*args, **kwargs or {})

"""A plan is one kind of work on a stage of the model, with a program for each batch size that it meets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayfl.engine.compiled.kernels.kernel import CALL_STEP, FIRST_ROW, FIT_STEP, PROGRAM, STEP_WORDS
from rayfl.engine.compiled.passes import Passes, RowBlock
from rayfl.engine.compiled.program import AssembledProgram, Buffer, slot
from rayfl.engine.compiled.slots import SCRATCH, Bound, KernelCall, ProgramError, Slots

Emit = Callable[[Passes], None]
EmitAround = Callable[[tuple[int, ...], Passes], None]  # it takes the steps' batch sizes

_KEPT_PROGRAMS = 512


class _StepRecords(NamedTuple):
    address: int  # of the steps' records
    steps: int
    scratch_size: int
    memory: object  # which has to live as long as the address


class Plan:
    def __init__(
        self, sizes: Mapping[str, int], emit: Emit, around: tuple[EmitAround, EmitAround] | None = None
    ) -> None:
        """`sizes` are those of the model's tensors. What comes `around` the steps gets all their rows."""
        self._slots, self._sizes, self._emit, self._around = (Slots(), Slots()), sizes, emit, around
        self._program = lru_cache(_KEPT_PROGRAMS)(self._assemble)
        self._schedule = lru_cache(_KEPT_PROGRAMS)(self._scheduled)

    def run(self, batches: tuple[int, ...], bound: Bound, first_step: int = 0, part: int = 0) -> None:
        self.bind(batches, bound, first_step, part)()

    def bind(self, batches: tuple[int, ...], bound: Bound, first_step: int = 0, part: int = 0) -> KernelCall:
        """One step for each of these batch sizes, all in one call. It adds the scratch memory to `bound`.

        The caller has checked that each of bound["rows"] is a row of the slots that are read by row.
        """
        steps, count, scratch_size, memory = self._schedule(batches, first_step, part)
        if scratch_size > (bound[SCRATCH].shape[0] if SCRATCH in bound else 0):
            bound[SCRATCH] = torch.empty(scratch_size, dtype=torch.float32).numpy()
        if len(bound["rows"]) != sum(batches):
            raise ProgramError(f"{len(bound['rows'])} rows were given for batches of {sum(batches)}")
        return self._slots[part].bind(steps, count, bound, memory)

    def _assemble(self, emit: Emit, batch: int) -> AssembledProgram:
        passes = Passes(self._sizes, batch)
        passes.gradients = KeptGradients(passes, frozenset())
        emit(passes)
        return passes.assembler.finish(self._slots)

    def _scheduled(self, batches: tuple[int, ...], first_step: int, part: int) -> _StepRecords:
        firsts = accumulate(batches, initial=0)
        calls = [(self._program(self._emit, batch), next(firsts), step) for step, batch in enumerate(batches)]
        if self._around:
            before, after = (self._assemble(partial(emit, batches), sum(batches)) for emit in self._around)
            calls = [(before, 0, 0), *calls, (after, 0, len(batches))]
        programs = [program for program, _, _ in calls]
        steps = np.empty((len(calls), STEP_WORDS), np.int64)
        steps[:, PROGRAM] = [program.addresses[part] for program in programs]
        steps[:, [FIRST_ROW, CALL_STEP]] = [call[1:] for call in calls]
        steps[:, FIT_STEP] = steps[:, CALL_STEP] + first_step
        scratch_size = max(program.scratch_size for program in programs)
        return _StepRecords(steps.ctypes.data, len(steps), scratch_size, (steps, programs))


class KeptGradients:
    """Leaves each gradient in the slot ("gradient", name)."""

    def __init__(self, passes: Passes, names: frozenset[str]) -> None:
        self._passes, self._names = passes, names

    def wants(self, name: str | None) -> bool:
        return name in self._names

    @contextmanager
    def whole(self, name: str | None) -> Iterator[Buffer | None]:
        yield self._buffer(name) if name and self.wants(name) else None

    def by_rows(self, name: str, rows: int) -> Iterator[RowBlock]:
        if self.wants(name):
            yield RowBlock(range(rows), self._buffer(name))

    def _buffer(self, name: str) -> Buffer:
        return slot(("gradient", name), self._passes.sizes[name])


def as_weights(tensors: Mapping[str, Tensor]) -> Bound:
    return {("weight", name): tensor.contiguous() for name, tensor in tensors.items()}

"""A plan is one kind of work on a stage of the model, with a program for each batch size that it meets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from rayfl.core.heartbeat import beat
from rayfl.engine.compiled.kernels.kernel import CALL_STEP, FIRST_ROW, FIT_STEP, PROGRAM, STEP_WORDS
from rayfl.engine.compiled.passes import Passes, RowBlock
from rayfl.engine.compiled.program import Buffer, Program, slot
from rayfl.engine.compiled.slots import SCRATCH, Bound, ProgramError, Slots

_KEPT_PROGRAMS = 256


class Plan:
    def __init__(self, sizes: Mapping[str, int], emit: Callable[[Passes], None]) -> None:
        """`sizes` are those of the model's tensors."""
        self._slots, self._sizes, self._emit = (Slots(), Slots()), sizes, emit
        self._program = lru_cache(_KEPT_PROGRAMS)(self._assemble)
        self._schedule = lru_cache(_KEPT_PROGRAMS)(self._scheduled)

    def run(self, batches: tuple[int, ...], bound: Bound, first_step: int = 0, part: int = 0) -> None:
        """One step for each of these batch sizes, all in one call. It adds the scratch memory to `bound`.

        The caller has checked that each of bound["rows"] is a row of the slots that are read by row.
        """
        beat()
        steps, scratch_size, _ = self._schedule(batches, first_step, part)
        if SCRATCH not in bound or bound[SCRATCH].shape[0] < scratch_size:
            bound[SCRATCH] = torch.empty(scratch_size, dtype=torch.float32)
        if len(bound["rows"]) != sum(batches):
            raise ProgramError(f"{len(bound['rows'])} rows were given for batches of {sum(batches)}")
        self._slots[part].run(steps, len(batches), bound)

    def _assemble(self, batch: int) -> Program:
        passes = Passes(self._sizes, batch)
        passes.gradients = KeptGradients(passes, frozenset())
        self._emit(passes)
        return passes.assembler.finish(self._slots)

    def _scheduled(self, batches: Sequence[int], first_step: int, part: int) -> tuple[int, int, object]:
        """The address of the steps' records, their scratch size, and what has to live as long as that address."""
        programs = {batch: self._program(batch) for batch in set(batches)}
        steps = np.empty((len(batches), STEP_WORDS), np.int64)
        steps[:, PROGRAM] = [programs[batch].addresses[part] for batch in batches]
        steps[:, FIRST_ROW] = np.cumsum(batches) - batches
        steps[:, CALL_STEP] = range(len(batches))
        steps[:, FIT_STEP] = steps[:, CALL_STEP] + first_step
        return steps.ctypes.data, max(one.scratch_size for one in programs.values()), (steps, programs)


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

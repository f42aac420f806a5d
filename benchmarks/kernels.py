"""The share of one core's peak that the compiled engine's kernels reach, and how long they take to build.

    python benchmarks/kernels.py

The peak is the rate of a kernel that does nothing but multiply and add in registers. It is measured in turns
with each round. The kernels' rate counts the multiplications of dense arithmetic, forward and backward.
"""

import math
import statistics
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
from sides import file_of

from rayfl.config.reading import read_experiment
from rayfl.engine.compiled.compiled_part import compiled_part
from rayfl.engine.compiled.convolution import Convolution
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.kernels import library, machine_code
from rayfl.engine.compiled.kernels.kernel import Floats, Int, Processor, kernel
from rayfl.engine.compiled.kernels.language import LANES, Variable, fma, loop
from rayfl.engine.compiled.linear import Linear
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.program import slot
from rayfl.models.network import TRAINING
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import repeatable
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.process import keep_freed_memory
from rayfl.simulation.rounds import first_state, run_round

WORKLOADS = {"w1": 100, "w2": 10, "own_cnn": 10, "w3": 1}  # with the clients of a round
REPEATS = 15
_SPINS = 2_000_000


def _chains(registers: int) -> int:
    return min(registers - 2, 16)


@kernel(lambda k: {"out": 17 * LANES})
def spin(processor: Processor, out: Floats, count: Int) -> None:
    factor = out.load(16 * LANES)
    sums = [Variable(out.load(place * LANES)) for place in range(_chains(processor.registers))]
    for _ in loop(count):
        for total in sums:
            total.set(fma(factor, factor, total))
    for place, total in enumerate(sums):
        out.store(place * LANES, total)


def multiplications(stage: Stage) -> int:
    """For one sample's step. The first layer's input needs no gradient."""
    counts = [
        math.prod(node.shape) * node.inputs[0].shape[0] * getattr(node.layer, "taps", 1)
        for node in stage.nodes
        if isinstance(node.layer, Linear | Convolution)
    ]
    return 3 * sum(counts) - counts[0]


class Stopwatch:
    """Adds up the time inside the kernels."""

    def __init__(self, run: library.Run) -> None:
        self._run, self._seconds = run, 0.0

    def __call__(self, *arguments: int) -> int:
        began = time.perf_counter()
        status = self._run(*arguments)
        self._seconds += time.perf_counter() - began
        return status

    def time(self, work: Callable[[], object]) -> tuple[float, float]:
        """The seconds in the kernels, and in all."""
        self._seconds, began = 0.0, time.perf_counter()
        work()
        return self._seconds, time.perf_counter() - began


def main() -> None:
    keep_freed_memory()
    target, began = machine_code.host_target(), time.perf_counter()
    code = machine_code.object_code(target, checks_bounds=False)  # with `spin`, so not from the cache
    print(f"Building the kernels for {target.name} takes {time.perf_counter() - began:.1f} s.")
    watch = Stopwatch(library.load_code(target, code))
    with patch("rayfl.engine.compiled.slots.host_kernels", lambda: watch):
        for workload, clients in WORKLOADS.items():
            measure(workload, clients, watch, _SPINS * LANES * _chains(target.registers))


def measure(workload: str, clients: int, watch: Stopwatch, spun: int) -> None:
    job = prepare(
        read_experiment(file_of(workload), {"clients_per_round": clients, "engine": "compiled"})
    ).job
    state, executor = first_state(job), LocalExecutor(job, use_gpu=False)
    stage = compiled_part(job.network, job.federation.x.shape[1:]).graph(TRAINING).whole
    work = multiplications(stage) * clients * job.federation.train.sizes().mean()
    plan = Plan({}, lambda passes: passes.emit(spin, out=slot("out", 17 * LANES), count=_SPINS))
    bound = {"out": np.zeros(17 * LANES, np.float32), "rows": np.zeros(1, np.int64)}
    rows = []
    with repeatable(job):
        for _ in range(REPEATS):
            inside, whole = watch.time(lambda: run_round(job, state, executor))
            peak = spun / watch.time(lambda: plan.run((1,), bound))[0]
            rows.append((inside / clients, (whole - inside) / clients, peak, work / inside / peak))
    inside, outside, peak, share = map(statistics.median, zip(*rows, strict=True))
    print(
        f"{workload:8}a client: {1000 * inside:.2f} ms in the kernels, {1000 * outside:.2f} ms outside; "
        f"{share:.0%} of a peak of {2 * peak / 1e9:.0f} GFLOPS",
        flush=True,
    )


if __name__ == "__main__":
    main()

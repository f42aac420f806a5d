"""How much longer a round of W1 takes under central differential privacy, with the accounting.

    python benchmarks/privacy.py [--repeats N] [MEASURE ...]

A private round has 100 clients on average, and the plain one has exactly 100.
"""

from functools import partial

from sides import IN_PROCESS, ON_RAY, rayfl_run
from targets import Target, run_targets

MOST = 1.5
QUICK_END = ("eval.clients=10", "report=false")


def ratio(runtime: tuple[str, ...], clip: str) -> float:
    plain = rayfl_run("w1", *runtime, *QUICK_END)
    private = rayfl_run("w1", *runtime, *QUICK_END, f"privacy.clip={clip}", "privacy.epsilon=4")
    return private.round / plain.round


TARGETS = {
    "actors": Target(
        "A private round over a plain one, on two actors", partial(ratio, ON_RAY, "1"), most=MOST
    ),
    "process": Target("The same in one process", partial(ratio, IN_PROCESS, "1"), most=MOST),
    "adaptive": Target("On two actors, with an adaptive clip", partial(ratio, ON_RAY, "adaptive"), most=MOST),
}

if __name__ == "__main__":
    run_targets(__doc__, TARGETS)

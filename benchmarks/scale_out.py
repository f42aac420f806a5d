"""Measures how a round is shared among many actors, and what is left to the driver.

    python benchmarks/scale_out.py [--repeats N] [MEASURE ...]

The actors have logical CPUs, and the clients sleep in place of computing, so two cores are enough. It needs
about 12 GB of memory. Run nothing else on the machine meanwhile.
"""

import tempfile
from functools import partial

import numpy as np
from commands import python
from numpy.typing import NDArray
from sides import HERE, file_of
from targets import Target, run_targets

import rayfl

TIMED = 6  # rounds, the last of a run. By then all the actors are up, and their speeds are known
ACTORS = 32
COMMON = "report=false", "eval.clients=2", "runtime.gpus_per_actor=0", "runtime.checkpoint_seconds=3600"


def log_of(algorithm: str, *overrides: str) -> dict[str, NDArray[np.float64]]:
    with tempfile.TemporaryDirectory() as out:
        own = f"algorithm={HERE / 'stand_ins.py'}:{algorithm}"
        python("-m", "rayfl", "run", file_of("w1"), own, *COMMON, *overrides, "--out", out)
        rounds = rayfl.load(out).rounds
    return {name: rounds[name].to_numpy()[-TIMED - 1 :] for name in rounds.column_names}


def share_of_ideal(*overrides: str) -> float:
    log = log_of("Sleeping", "clients_per_round=128", f"runtime.actors={ACTORS}", "rounds=12", *overrides)
    seconds = np.diff(log["elapsed"]).mean()
    print(f"  a round: {seconds:.3f} s, on at least {log['actors'].min():.0f} actors")
    return log["slept"][1:].mean() / ACTORS / seconds


def busy_actors() -> float:
    """W1's own rounds."""
    return log_of("Sleeping", f"runtime.actors={ACTORS}", "rounds=14")["actors"].min()


def driver_time_ratio() -> float:
    large = (
        "model.hidden=[3000,2950]",
        "engine=loop",
        "clients_per_round=16",
        "algorithm.seconds=0.5",
        "rounds=8",
    )
    logs = [log_of("Sleeping", *large, f"runtime.actors={actors}") for actors in (2, 16)]
    few, many = (np.diff(log["driver_cpu"]).mean() for log in logs)
    print(f"  the driver's CPU time: {few:.3f} s, and {many:.3f} s on {logs[1]['actors'].min():.0f} actors")
    return many / few


def driver_bytes_ratio() -> float:
    settings = "runtime.actors=2", "rounds=12"
    logs = (log_of("CountedScaffold", *settings, f"clients_per_round={count}") for count in (25, 200))
    few, many = (np.diff(log["driver_bytes"]).mean() for log in logs)
    print(f"  through the driver: {few / 1e6:.2f} MB and {many / 1e6:.2f} MB")
    return many / few


UNEQUAL = "data.partition={name: dirichlet, clients: 1000, alpha: 0.3}"
TARGETS = {
    "busy": Target(
        f"Of {ACTORS} actors, those that take part in every round of W1", busy_actors, least=ACTORS
    ),
    "equal": Target(
        f"128 sleeping clients on {ACTORS} actors, of the ideal speed-up", share_of_ideal, least=0.8
    ),
    "unequal": Target("The same, with Dirichlet sizes", partial(share_of_ideal, UNEQUAL), least=0.8),
    "driver_time": Target(
        "The driver's CPU time with a 45 MB model, 16 actors over 2", driver_time_ratio, most=1.5
    ),
    "driver_bytes": Target(
        "SCAFFOLD's bytes through the driver, 200 clients over 25", driver_bytes_ratio, most=1
    ),
}

if __name__ == "__main__":
    run_targets(__doc__, TARGETS)

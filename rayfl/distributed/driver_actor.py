"""The process that runs the rounds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from rayfl.core.errors import failures_as_run_errors
from rayfl.distributed.client_actor import Handle
from rayfl.distributed.pool import ActorPool
from rayfl.distributed.resources import ResourcePlan
from rayfl.experiment.driver import Driver
from rayfl.experiment.events import Event, Notice
from rayfl.experiment.folder import RunFolder
from rayfl.simulation.allocator import keep_freed_memory


class DriverActor:
    def __init__(self, client_actors: list[Handle], plan: ResourcePlan) -> None:
        keep_freed_memory()
        self._pool = ActorPool(client_actors, plan)

    def ping(self) -> None:
        pass

    def run(self, run: list[Any], folder: Path) -> Iterator[Event]:
        """`run` holds a reference to the `Prepared`, which the client actors fetch too."""
        pool, target = self._pool, RunFolder(folder)
        was_locked = target.is_locked()

        def stop_if_orphaned() -> None:
            """If the caller is killed its lock goes at once, but Ray takes seconds to end this actor."""
            if was_locked and not target.is_locked():
                ray.actor.exit_actor()

        pool.run, pool.after_waiting = run, stop_if_orphaned
        with failures_as_run_errors():
            for event in Driver(ray.get(run[0]), target, pool).run():
                while pool.deaths:
                    yield Notice(pool.deaths.pop(0))
                yield event

"""The process that runs the rounds."""

import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import ray

from rayfl.core.errors import RunError, failures_as_run_errors
from rayfl.distributed.client_actor import Handle
from rayfl.distributed.parcels import Parcel
from rayfl.distributed.pool import ActorPool
from rayfl.runner.driver import Driver
from rayfl.runner.events import Event, Notice
from rayfl.runner.preparation import Prepared
from rayfl.runner.resources import ResourcePlan
from rayfl.simulation.process import keep_freed_memory
from rayfl.storage.folder import RunFolder
from rayfl.storage.saved_states import StatesLostError

_LOOK_SECONDS = 0.2
_MOST_LOSSES = 4


def drive(pool: ActorPool, prepared: Prepared, run: Parcel, folder: RunFolder) -> Generator[Event]:
    """`run` holds `prepared`, for the client actors to fetch."""
    losses: Counter[int] = Counter()  # by the last saved round
    while True:
        pool.serve(run, prepared.experiment.runtime.timeout_seconds)
        try:
            with closing(Driver(prepared, folder, pool).run()) as events:
                for event in events:
                    while pool.members.notices:
                        yield Notice(pool.members.notices.pop(0))
                    yield event
            return
        except StatesLostError as error:
            losses[saved := folder.checkpoints.last_round()] += 1
            if losses[saved] >= _MOST_LOSSES:
                raise RunError(
                    f"clients' states were lost {_MOST_LOSSES} times before a checkpoint could save them. "
                    f"Lower runtime.checkpoint_seconds, and resume. Ray's account: {error.__cause__}"
                ) from error
        finally:
            for slot in range(pool.workers):
                pool.members.hang_up(slot)
        yield Notice("Some clients' states were lost with their node. The run takes up its last checkpoint.")


class DriverActor:
    def __init__(self, client_actors: list[Handle], plan: ResourcePlan, start_seconds: float) -> None:
        keep_freed_memory()
        self._pool = ActorPool(client_actors, plan, start_seconds)

    def ping(self) -> None:
        pass

    def run(self, run: Parcel, folder: Path) -> Iterator[Event]:
        """`run` holds the `Prepared`."""
        target = RunFolder(folder)
        was_locked, looked_at = target.is_locked(), 0.0

        def stop_if_asked() -> None:
            """If the caller is killed its lock goes at once, but Ray takes seconds to end this actor."""
            nonlocal looked_at
            if was_locked and not target.is_locked():  # every time, or a short round could still be written
                ray.actor.exit_actor()
            if time.monotonic() - looked_at < _LOOK_SECONDS:
                return
            looked_at = time.monotonic()
            if target.stop_request.exists():
                raise RunError("the run was asked to stop")

        self._pool.calls.after_waiting = stop_if_asked
        with failures_as_run_errors():
            yield from drive(self._pool, run.open(), run, target)

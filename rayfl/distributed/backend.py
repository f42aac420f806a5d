"""The Ray backend, as the process that asks for a run sees it."""

import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pickle import PicklingError

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfl.config.schema import Runtime
from rayfl.core.errors import InputError, RunError
from rayfl.core.user_code import modules_to_ship
from rayfl.distributed.calls import own_errors
from rayfl.distributed.client_actor import Handle, start_client_actor
from rayfl.distributed.connection import connected
from rayfl.distributed.driver_actor import DriverActor
from rayfl.distributed.nodes import check_nodes, node_resources, node_supplies, this_node
from rayfl.distributed.parcels import Parcel
from rayfl.runner.events import Event, Notice, Progress
from rayfl.runner.preparation import Prepared
from rayfl.runner.resources import Needs, ResourcePlan, plan_resources
from rayfl.simulation.process import release_freed_memory
from rayfl.storage.folder import RunFolder

_RemoteDriver = ray.remote(DriverActor)
_START_SECONDS = 60  # for all the client actors to come up
_DRIVER_START_SECONDS = 600
_SAVE_SECONDS = 100
_STOP_SECONDS = 10
_MOST_DEATHS = 4


def ship_user_code() -> None:
    """From now on, send the user's own classes to other processes whole, rather than by name."""
    for module in modules_to_ship():
        ray.cloudpickle.register_pickle_by_value(module)
    if "transformers_modules" in sys.modules:  # where transformers puts a backbone's own code
        ray.cloudpickle.register_pickle_by_value(sys.modules["transformers_modules"])


class RayBackend:
    """A driver actor and its client actors. They can serve any number of runs, one at a time."""

    def __init__(self, plan: ResourcePlan) -> None:
        self.plan = plan
        self._start(_START_SECONDS)

    def __str__(self) -> str:
        return f"Ray: a driver actor and {self.plan}"

    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]:
        ship_user_code()
        try:
            run = Parcel.of(prepared, prepared.job.federation.x)
        except (TypeError, PicklingError) as error:
            raise InputError(
                f"the model or a method cannot be sent to Ray's actors: {error.__cause__ or error}. "
                "Remove that object from it, or set runtime.backend=local."
            ) from error
        release_freed_memory()
        folder.stop_request.unlink(missing_ok=True)
        self._await_driver()  # until then, an interrupt has nothing to save, and so need not wait
        try:
            yield from self._run_with_restarts(run, folder)
        except (KeyboardInterrupt, GeneratorExit):
            self._ask_to_stop(folder)
            raise

    def close(self) -> None:
        """End the actors, and wait until the driver can no longer write."""
        for actor in (self._driver, *self.client_actors):
            ray.kill(actor)
        deadline = time.monotonic() + _STOP_SECONDS
        with suppress(ActorDiedError, OutOfMemoryError):
            while time.monotonic() < deadline:
                with suppress(ray.exceptions.ActorUnavailableError, TimeoutError):
                    ray.get(self._driver.ping.remote(), timeout=1)

    def _start(self, start_seconds: float) -> None:
        # All start at once, since each spends its first seconds importing torch.
        self.client_actors = [start_client_actor(self.plan) for _ in range(self.plan.actors)]
        # The driver writes the run folder, so it sits on this node. It mostly waits, so it takes no CPU.
        here = NodeAffinitySchedulingStrategy(this_node(), soft=False)
        driver: Handle = _RemoteDriver.options(num_cpus=0, scheduling_strategy=here)
        self._driver = driver.remote(self.client_actors, self.plan, start_seconds)

    def _await_driver(self) -> None:
        """Where a worker process cannot start, Ray goes on trying for ever."""
        answered, _ = ray.wait([self._driver.ping.remote()], timeout=_DRIVER_START_SECONDS)
        if not answered:
            raise RunError(
                f"Ray has started no process for the driver in {_DRIVER_START_SECONDS} s. "
                "To run without Ray, set runtime.backend=local."
            )

    def _run_with_restarts(self, run: Parcel, folder: RunFolder) -> Iterator[Event]:
        furthest: dict[str, int] = {}
        deaths = 0  # since the run last got further
        while True:
            try:
                with own_errors():
                    for reference in self._driver.run.remote(run, folder.path):
                        event = ray.get(reference)
                        if isinstance(event, Progress) and event.done > furthest.get(event.stage, -1):
                            furthest[event.stage], deaths = event.done, 0
                        yield event
                return
            except (RayActorError, OutOfMemoryError) as error:
                if (deaths := deaths + 1) >= _MOST_DEATHS:
                    raise RunError(
                        f"the driver actor died {deaths} times without getting further. If memory ran out, "
                        f"lower runtime.state_memory_mb, and resume. Ray's account of the last: {error}"
                    ) from error
            yield Notice("The driver actor died. A new one takes up the last checkpoint.")
            self.close()  # the client actors may be busy with its tasks
            self._start(start_seconds=0)

    def _ask_to_stop(self, folder: RunFolder) -> None:
        """The driver drops the round under way and writes a checkpoint. A second interrupt does not wait."""
        with suppress(RayError, OSError):
            try:
                folder.stop_request.touch()
                ray.get(self._driver.ping.remote(), timeout=_SAVE_SECONDS)  # it answers once `run` has ended
            finally:
                folder.stop_request.unlink(missing_ok=True)


def cluster_has_gpu(runtime: Runtime) -> bool | None:
    """None if there is no cluster yet, so that the run will start its own."""
    if not (runtime.joins_a_cluster or ray.is_initialized()):
        return None
    with connected(runtime.address):
        return any(node.get("GPU") for node in node_resources())


@contextmanager
def ray_backend(runtime: Runtime, needs: Needs) -> Iterator[RayBackend]:
    with connected(runtime.address):
        check_nodes()
        backend = RayBackend(plan_resources(runtime, needs, node_supplies()))
        try:
            yield backend
        finally:
            backend.close()

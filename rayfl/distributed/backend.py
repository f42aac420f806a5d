"""The Ray backend, as the process that asks for a run sees it."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pickle import PicklingError

import ray
from ray.exceptions import ActorDiedError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfl.core.errors import InputError, RunError
from rayfl.core.user_code import modules_to_ship
from rayfl.distributed.client_actor import Handle, start_client_actor
from rayfl.distributed.connection import connected
from rayfl.distributed.driver_actor import DriverActor
from rayfl.distributed.pool import own_errors
from rayfl.distributed.resources import ResourcePlan, plan_resources
from rayfl.experiment.events import Event
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.preparation import Prepared
from rayfl.experiment.schema import Runtime

_RemoteDriver = ray.remote(DriverActor)
_STOP_SECONDS = 10


def ship_user_code() -> None:
    """From now on, send the user's own classes to other processes whole, rather than by name."""
    for module in modules_to_ship():
        ray.cloudpickle.register_pickle_by_value(module)


class RayBackend:
    """A driver actor and its client actors. They can serve any number of runs, one at a time."""

    def __init__(self, plan: ResourcePlan) -> None:
        self.plan = plan
        # All start at once, since each spends its first seconds importing torch.
        self.client_actors = [start_client_actor(plan) for _ in range(plan.actors)]
        # The driver writes the run folder, so it sits on this node. It mostly waits, so it takes no CPU.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        driver: Handle = _RemoteDriver.options(num_cpus=0, scheduling_strategy=here)
        self._driver = driver.remote(self.client_actors, plan)

    def __str__(self) -> str:
        return f"Ray: a driver actor and {self.plan}"

    def run(self, prepared: Prepared, folder: RunFolder) -> Generator[Event]:
        ship_user_code()
        try:
            run = [ray.put(prepared)]
        except (TypeError, PicklingError) as error:
            raise InputError(
                f"the model or a method cannot be sent to Ray's actors: {error.__cause__ or error}. "
                "Remove that object from it, or set runtime.backend=local."
            ) from error
        try:
            with own_errors():
                for event in self._driver.run.remote(run, folder.path):
                    yield ray.get(event)
        except RayActorError as error:
            raise RunError(f"the driver actor died. Run the same command to resume. {error}") from error

    def close(self) -> None:
        """End the actors, and wait until the driver can no longer write."""
        for actor in (self._driver, *self.client_actors):
            ray.kill(actor)
        deadline = time.monotonic() + _STOP_SECONDS
        with suppress(ActorDiedError):
            while time.monotonic() < deadline:
                with suppress(ray.exceptions.ActorUnavailableError, TimeoutError):
                    ray.get(self._driver.ping.remote(), timeout=1)


@contextmanager
def ray_backend(runtime: Runtime, threads: int, useful_actors: int) -> Iterator[RayBackend]:
    with connected(runtime.address):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        backend = RayBackend(plan_resources(runtime, threads, useful_actors, nodes))
        try:
            yield backend
        finally:
            backend.close()

"""The clients' half of a round: a task trains part of the round's tree, and returns one partial sum."""

import math
from dataclasses import dataclass, field

from rayfl.core.errors import DivergenceError
from rayfl.core.tensors import Tensors, copied, first_not_finite
from rayfl.core.uploads import Totals
from rayfl.engine.client import EngineClient, Occasion
from rayfl.simulation.plan import Cohort, Tree
from rayfl.simulation.state import Broadcast
from rayfl.simulation.worker import Worker


@dataclass
class PartialSum:
    totals: Totals
    saved: dict[int, Tensors]  # the clients' new states
    loss_sum: float
    samples_seen: int
    bytes_up: int
    excluded: dict[int, str] = field(default_factory=dict)  # why, by client

    def add(self, other: "PartialSum") -> "PartialSum":
        self.totals.merge(other.totals)
        self.saved |= other.saved
        self.loss_sum += other.loss_sum
        self.samples_seen += other.samples_seen
        self.bytes_up += other.bytes_up
        self.excluded |= other.excluded
        return self

    @classmethod
    def of(cls, clients: list[EngineClient]) -> "PartialSum":
        totals, bytes_up = Totals(), 0
        for client in clients:
            for key, upload in client.uploads.items():
                totals.add(client.index, key, upload)
                bytes_up += upload.size_in_bytes()
        saved = {client.index: copied(client.to_save()) for client in clients}
        loss_sum = sum(client.loss_sum for client in clients)
        return cls(totals, saved, loss_sum, sum(client.samples_seen for client in clients), bytes_up)

    def is_finite(self) -> bool:
        states_are_finite = not any(map(first_not_finite, self.saved.values()))
        return math.isfinite(self.loss_sum) and states_are_finite and self.totals.is_finite()


@dataclass(frozen=True)
class TrainTask:
    round: int
    tree: Tree
    saved: dict[int, Tensors]

    def __call__(self, worker: Worker, broadcast: Broadcast) -> PartialSum:
        job = worker.job
        occasion = worker.occasion(broadcast, self.round, job.training.in_round(self.round, job.rounds))
        result = self.tree.fold(lambda leaf: self._train(worker, occasion, leaf.clients), PartialSum.add)
        result.totals.move_to_cpu()
        return result

    def _train(self, worker: Worker, occasion: Occasion, cohort: Cohort) -> PartialSum:
        job, algorithm = worker.job, worker.job.algorithm
        if algorithm.pools_data:
            clients = [worker.pooled_client(occasion, cohort, self.saved)]
        else:
            clients = worker.clients(occasion, cohort, self.saved)
        worker.run(algorithm.train, occasion, clients)
        for client in clients:
            if "weights" not in client.uploads:
                client.send_mean("weights", client.shared, algorithm.weight(client))

        # One NaN spoils a sum, so checking the sum checks every update, at a fraction of the cost.
        result = PartialSum.of(clients)
        if result.is_finite():
            return result
        excluded = {
            client.index: f"client {job.federation.names[client.index]} diverged in round {self.round}: "
            f"{fault} is not finite"
            for client in clients
            if (fault := _fault(client))
        }
        if excluded and job.on_divergence == "stop":
            raise DivergenceError(
                f"{excluded[min(excluded)]}. Lower train.lr, or set on_divergence: exclude to leave it out."
            )
        result = PartialSum.of([client for client in clients if client.index not in excluded])
        result.excluded = excluded
        return result


def _fault(client: EngineClient) -> str | None:
    for key, upload in client.uploads.items():
        if name := first_not_finite(upload.counted()):
            return f"tensor {name}" if key == "weights" else f"tensor {name} of the upload {key!r}"
    if name := first_not_finite(client.to_save()):
        return f"its saved tensor {name}"
    return None if math.isfinite(client.loss_sum) else "its loss"

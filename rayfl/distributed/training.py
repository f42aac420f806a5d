"""Trains one tree of clients on a pool. The sums and the large states stay on the actors' nodes."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import ObjectLostError

from rayfl.core.errors import RunError
from rayfl.core.tensors import size_in_bytes
from rayfl.distributed.calls import Calls, InputLostError, Request
from rayfl.distributed.client_actor import SumReport, TrainReport, sum_of_packets
from rayfl.distributed.local_exchange import LocalExchange, SharedPacket, fetched
from rayfl.distributed.shares import Shares, Speeds, Subtree
from rayfl.distributed.sums import Addition, PendingSums, StoredSum
from rayfl.distributed.transport import StoredState, pack, pack_task, unpack
from rayfl.runner.resources import THROUGH_RAY, THROUGH_SHARED_MEMORY
from rayfl.simulation.plan import clients_in_a_task
from rayfl.simulation.training import PartialSum, TreeWork
from rayfl.storage.run_state import Broadcast
from rayfl.storage.saved_states import LEAST_STORED_BYTES, StatesLostError
from rayfl.storage.shared_memory import SharedSlot

_MOST_LOSSES = 4  # of one sum


class TreeTraining:
    def __init__(
        self,
        calls: Calls,
        speeds: Speeds,
        exchange: LocalExchange | None,
        work: TreeWork,
        broadcast: Broadcast,
    ) -> None:
        self._calls, self._speeds, self._exchange, self._work = calls, speeds, exchange, work
        self._broadcast = pack(broadcast)
        while not calls.members.idle:
            calls.wait()
        speeds.begin_round()
        self._shares = Shares(
            work.tree,
            Counter(map(calls.members.node_of, calls.members.idle)),
            speeds,
            size_in_bytes(broadcast.weights),
            clients_in_a_task(work.state_bytes),
            THROUGH_SHARED_MEMORY if self._local_exchange() else THROUGH_RAY,
        )
        self._sums = PendingSums()
        self._again: list[Request] = []  # whose actors have died
        self._errors: dict[str, Exception] = {}  # by path
        self._losses: Counter[str] = Counter()

    def run(self) -> PartialSum:
        while True:
            if self._errors and not self._could_fail_earlier():
                raise self._errors[min(self._errors)]
            self._send()
            if last := self._sums.last:
                try:
                    packets = fetched([one.place for one in last.sums])
                except ObjectLostError:
                    self._sums.last = None
                    self._train_again(last)
                    continue
                return sum_of_packets([one.path for one in last.sums], packets).owned()
            for request, outcome in self._calls.wait():
                self._receive(request, outcome)

    def _could_fail_earlier(self) -> bool:
        """The error that is reported is the first in the tree, so that it does not depend on timing."""
        self._shares.drop_after(first := min(self._errors))
        requests = *self._again, *self._calls.running
        return bool(self._shares) or any(request.subject.path < first for request in requests)

    def _send(self) -> None:
        calls, members = self._calls, self._calls.members
        while members.idle and self._again:
            request, actor = self._again.pop(), members.idle[0]
            calls.send(actor, self._request(request.subject, actor).in_place_of(request))
        for addition in list(self._sums.due):
            if (slot := members.idle_on(addition.best_node)) is not None:
                self._sums.due.remove(addition)
                calls.send(slot, self._request(addition, slot))
        if not self._shares:
            return
        # Each node's own actors choose before those of other nodes, and the fastest of them first.
        fastest_first = sorted(members.idle, key=self._speeds.relative, reverse=True)
        for may_help in (False, True):
            for slot in fastest_first:
                node = members.node_of(slot)
                if slot in members.idle and (self._shares if may_help else self._shares.has_work_for(node)):
                    subtree = self._shares.take(node, self._speeds.relative(slot))
                    calls.send(slot, self._request(subtree, slot))

    def _local_exchange(self) -> LocalExchange | None:
        members = self._calls.members
        return self._exchange if all(map(members.is_here, members.descriptions)) else None

    def _request(self, subject: Subtree | Addition, actor: int) -> Request:
        members, exchange = self._calls.members, self._local_exchange()
        can_read = exchange is not None and exchange.is_used_by.get(members.actors[actor], False)
        if isinstance(subject, Addition):
            paths, places = [one.path for one in subject.sums], [one.place for one in subject.sums]
            if not can_read:
                places = [place.opened() if isinstance(place, SharedPacket) else place for place in places]
            is_local = all(isinstance(place, SharedPacket) for place in places)
            slot = exchange.lend(max(one.size for one in subject.sums)) if exchange else None
            return Request(subject, "add", (slot, subject.path, paths, places), 1, is_local=is_local)

        task, state_bytes = self._work.task_of(subject.tree), self._work.state_bytes
        stored_states = subject.tree.size if state_bytes >= LEAST_STORED_BYTES else 0
        if stored_states and exchange:
            slots = {client: exchange.states.lend(state_bytes) for client in subject.tree.clients}
            task, stored_states = replace(task, slots=slots), 0
        packet, stored = pack_task(task, leaves_node=not members.is_here(actor))
        slot = exchange.lend(self._broadcast.size) if exchange else None
        broadcast = (can_read and self._shared_broadcast) or self._stored_broadcast
        is_local = isinstance(broadcast, SharedPacket) and not stored
        arguments = slot, packet, [broadcast], stored_states > 0, *stored
        return Request(subject, "train", arguments, 1 + stored_states, task, is_local)

    @cached_property
    def _shared_broadcast(self) -> SharedPacket | None:
        return self._exchange.share(self._broadcast) if self._exchange else None

    @cached_property
    def _stored_broadcast(self) -> Any:
        return ray.put(self._broadcast)

    def _receive(self, request: Request, outcome: Any) -> None:
        subject: Subtree | Addition = request.subject
        if outcome is Calls.ACTOR_LOST:
            self._again.append(request)
        elif isinstance(outcome, InputLostError):
            if isinstance(subject, Subtree):
                raise StatesLostError from outcome
            self._train_again(subject)
        elif isinstance(outcome, Exception):
            self._errors[subject.path] = outcome
        elif isinstance(subject, Subtree):
            self._keep_states(request, outcome)
            self._speeds.note(request.slot, subject.tree.total, outcome.seconds)
            self._keep_sum(request, outcome.total)
        else:
            self._keep_sum(request, outcome)

    def _keep_sum(self, request: Request, report: SumReport) -> None:
        slot: SharedSlot | None = request.arguments[0]
        if self._exchange and slot:
            self._exchange.take_back(slot, report.shared)
            self._exchange.is_used_by[self._calls.members.actors[request.slot]] = report.shared is not None
        place = report.shared or request.results[0]
        self._sums.arrive(StoredSum(request.subject.path, place, request.node, report.size))

    def _keep_states(self, request: Request, report: TrainReport) -> None:
        states = unpack(report.states)
        if self._exchange:
            self._exchange.states.take_back(request.task.slots, states)
        for client, reference in zip(request.task.tree.clients, request.results[1:], strict=False):
            if client in report.stored_memory:
                states[client] = StoredState(reference, report.stored_memory[client])
        self._work.keep(states)

    def _train_again(self, addition: Addition) -> None:
        self._losses[addition.path] += 1
        if self._losses[addition.path] >= _MOST_LOSSES:
            raise RunError(
                f"Ray lost the same clients' updates {_MOST_LOSSES} times, as when nodes keep failing. "
                "Run the same command to resume."
            )
        self._shares.put_back(Subtree(addition.path, self._work.tree.at(addition.path)))

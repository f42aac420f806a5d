"""Trains one tree of clients on a pool. The sums and the large states stay on the actors' nodes."""

from collections import Counter
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ObjectLostError

from rayfl.core.errors import RunError
from rayfl.core.tensors import size_in_bytes
from rayfl.distributed.calls import Calls, InputLostError, Request
from rayfl.distributed.client_actor import TrainReport
from rayfl.distributed.shares import Shares, Speeds, Subtree
from rayfl.distributed.sums import Addition, PendingSums, StoredSum
from rayfl.distributed.transport import StoredState, pack, pack_task, unpack
from rayfl.simulation.plan import add_by_paths, clients_in_a_task
from rayfl.simulation.training import PartialSum, TreeWork
from rayfl.storage.run_state import Broadcast
from rayfl.storage.saved_states import LEAST_STORED_BYTES, StatesLostError
from rayfl.storage.state_files import StateFiles

_MOST_LOSSES = 4  # of one sum


class TreeTraining:
    def __init__(
        self, calls: Calls, speeds: Speeds, files: StateFiles | None, work: TreeWork, broadcast: Broadcast
    ) -> None:
        self._calls, self._speeds, self._files, self._work = calls, speeds, files, work
        self._broadcast = ray.put(pack(broadcast))
        while not calls.members.idle:
            calls.wait()
        speeds.begin_round()
        self._shares = Shares(
            work.tree,
            Counter(map(calls.members.node_of, calls.members.idle)),
            speeds,
            size_in_bytes(broadcast.weights),
            clients_in_a_task(work.state_bytes),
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
                    sums = map(unpack, ray.get([one.reference for one in last.sums]))
                except ObjectLostError:
                    self._sums.last = None
                    self._train_again(last)
                    continue
                return add_by_paths({one.path: next(sums) for one in last.sums}, PartialSum.add)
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
            if isinstance(request.subject, Subtree):
                request = self._request(request.subject, actor).in_place_of(request)
            calls.send(actor, request)
        for addition in list(self._sums.due):
            if (slot := members.idle_on(addition.best_node)) is not None:
                self._sums.due.remove(addition)
                paths, references = [one.path for one in addition.sums], [o.reference for o in addition.sums]
                calls.send(slot, Request(addition, "add", (addition.path, paths, references), outputs=1))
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

    def _request(self, subtree: Subtree, actor: int) -> Request:
        members, task = self._calls.members, self._work.task_of(subtree.tree)
        stored_states = subtree.tree.size if self._work.state_bytes >= LEAST_STORED_BYTES else 0
        if stored_states and self._files and all(map(members.is_here, members.descriptions)):
            task = replace(task, slots={client: self._files.lend() for client in subtree.tree.clients})
            stored_states = 0
        packet, stored = pack_task(task, leaves_node=not members.is_here(actor))
        arguments = packet, [self._broadcast], stored_states > 0, *stored
        return Request(subtree, "train", arguments, outputs=1 + stored_states, task=task)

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
            self._sums.arrive(StoredSum(subject.path, request.results[0], request.node, outcome.sum_bytes))
        else:
            self._sums.arrive(StoredSum(subject.path, request.results[0], request.node, outcome))

    def _keep_states(self, request: Request, report: TrainReport) -> None:
        states = unpack(report.states)
        if self._files:
            self._files.take_back(request.task.slots, states)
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

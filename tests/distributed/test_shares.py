"""Plays rounds on a made-up clock, with no Ray."""

import heapq
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfl.distributed.shares import Shares, Speeds
from rayfl.distributed.sums import PendingSums, StoredSum
from rayfl.simulation.plan import Tree, add_by_paths

MODEL = 800_000


def tree_of(sizes):
    return Tree({(client,): int(size) for client, size in enumerate(sizes)})


def play(tree, paces, nodes=None, rounds=3, most_clients=10**6):
    """The last round's length, and its tasks as they ended. `paces` has each actor's work in a second."""
    speeds, nodes = Speeds(), nodes or ["here"] * len(paces)
    for _ in range(rounds):
        speeds.begin_round()
        shares, tasks = Shares(tree, Counter(nodes), speeds, MODEL, most_clients), []
        idle = [(0, -speeds.relative(slot), slot) for slot in range(len(paces))]
        heapq.heapify(idle)
        while shares:
            now, rank, slot = heapq.heappop(idle)
            subtree = shares.take(nodes[slot], speeds.relative(slot))
            speeds.note(slot, subtree.tree.total, seconds := subtree.tree.total / paces[slot])
            heapq.heappush(idle, (now + seconds, rank, slot))
            tasks.append((now + seconds, subtree, nodes[slot]))
    return max(idle)[0], [task[1:] for task in sorted(tasks, key=lambda task: task[0])]


def written(tree):
    return tree.fold(lambda leaf: leaf.clients, lambda left, right: [left, right])


def add_up(tasks, size):
    """The order in which the tasks' sums are added, how many cross nodes, and how many reach the driver."""
    sums, crossings = PendingSums(), 0

    def added(addition):
        parts = {one.path: one.place for one in addition.sums}
        return add_by_paths(parts, lambda left, right: [left, right], addition.path)

    for subtree, node in tasks:
        assert sums.last is None
        sums.arrive(StoredSum(subtree.path, written(subtree.tree), node, size))
        while sums.due:
            addition = sums.due.pop()
            crossings += sum(one.node != addition.best_node for one in addition.sums)
            sums.arrive(StoredSum(addition.path, added(addition), addition.best_node, size))
    return added(sums.last), crossings, len(sums.last.sums)


@given(
    sizes=st.lists(st.integers(1, 50), min_size=1, max_size=60),
    actors=st.lists(st.tuples(st.sampled_from([1, 3, 100, 10_000]), st.sampled_from("abc")), min_size=1),
    most_clients=st.integers(1, 60),
    size=st.sampled_from([1000, 3 * 10**6, 45 * 10**6]),
)
def test_any_actors_on_any_nodes_add_every_client_once_in_the_trees_order(sizes, actors, most_clients, size):
    tree, (paces, nodes) = tree_of(sizes), zip(*actors, strict=True)
    _, tasks = play(tree, paces, nodes, most_clients=most_clients)
    order, _, received = add_up(tasks, size)
    assert order == written(tree)
    assert max(subtree.tree.size for subtree, _ in tasks) <= most_clients
    assert received == 1 or (received == 2 and size < 4 * 2**20)


@pytest.mark.parametrize("actors", [2, 3, 5, 6, 12, 24, 32])
@pytest.mark.parametrize("alpha", [None, 0.5])
def test_any_number_of_actors_ends_together(actors, alpha):
    sizes = (
        np.full(384, 60)
        if alpha is None
        else 1 + 60 * 384 * np.random.default_rng(0).dirichlet([alpha] * 384)
    )
    tree = tree_of(sizes)
    seconds, _ = play(tree, [300] * actors)
    assert seconds <= 1.1 * max(tree.total / actors, max(tree.work.values())) / 300


def test_each_participant_can_have_an_actor():
    seconds, tasks = play(tree_of([60] * 100), [300] * 100)
    assert (seconds, len(tasks)) == (0.2, 100)


@pytest.mark.parametrize("pace", [300, 30_000])
def test_a_slow_actor_does_not_leave_the_others_idle(pace):
    paces = [pace / 4, pace, pace, pace]
    seconds, _ = play(tree_of([60] * 256), paces)
    assert seconds <= 1.15 * 60 * 256 / sum(paces)


def test_a_short_round_has_one_task_for_each_actor_and_leaves_idle_those_that_would_slow_it():
    assert len(play(tree_of([60] * 100), [30_000] * 2)[1]) == 2
    assert len(play(tree_of([60] * 100), [3_000_000] * 100)[1]) == 1


def test_work_is_held_back_only_where_an_actor_has_been_late():
    tree = tree_of([60] * 128)
    assert len(play(tree, [300] * 32)[1]) == 32
    assert len(play(tree, [100] + [300] * 31)[1]) > 64


def test_nodes_add_their_own_sums_first_and_meet_the_same_clients_again():
    tree, nodes = tree_of([60] * 256), [node for node in "abcd" for _ in range(8)]
    rounds = [play(tree, [300] * 32, nodes, rounds=count)[1] for count in (2, 3)]
    assert len(rounds[0]) > 32
    assert add_up(rounds[0], 45 * 10**6)[1] == add_up(rounds[0], 5 * 10**6)[1] == 3
    before, after = ({c: node for subtree, node in tasks for c in subtree.tree.clients} for tasks in rounds)
    assert before == after

import gc
import pickle
import sys

import pytest
import torch

from rayfl.core.tensors import copied
from rayfl.distributed.transport import pack_task, unpack
from rayfl.storage.saved_states import StatesLostError, memory_of
from rayfl.storage.state_files import StateFiles
from tests.support import assert_same_bits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use Ray's object store")


def large(value, size=30_000):
    return {"state/large": torch.full((size,), float(value))}


def kept(files, state):
    """As a round does it: the reference reaches the driver as a copy."""
    slot = files.lend()
    shared = pickle.loads(pickle.dumps(slot.put(state)))
    files.take_back({0: slot}, {0: shared})
    return shared


def test_tensors_of_any_kind_come_back_exactly_and_in_name_order():
    base = torch.arange(60_000.0).view(2, -1)
    state = {"z": base.T, "b": base.bfloat16(), "m": base > 2, "n": torch.tensor(7), "e": torch.ones(0, 2)}
    state["g"] = torch.ones(2, requires_grad=True)
    files = StateFiles.create()
    loaded = kept(files, state).load()
    assert list(loaded) == sorted(state)
    assert_same_bits(loaded, copied(state))


def test_a_slot_is_lent_again_only_when_its_state_is_no_longer_used():
    files = StateFiles.create()
    states = [kept(files, large(number)) for number in range(80)]
    freed = {state.slot for state in states[::2]}
    del states[::2]
    assert {kept(files, large(-1)).slot for _ in range(80)} <= freed
    assert [int(state.load()["state/large"][-1]) for state in states] == list(range(1, 80, 2))


def test_a_slot_whose_task_never_answered_is_not_lent_again():
    files = StateFiles.create()
    lost = files.lend()
    assert lost not in {kept(files, large(1)).slot for _ in range(40)}


def test_a_slot_counts_with_the_largest_state_that_it_has_held():
    files = StateFiles.create()
    kept(files, large(1, 90_000))
    assert kept(files, large(2)).memory == memory_of(large(1, 90_000))


def test_a_small_state_is_left_to_the_answer():
    files = StateFiles.create()
    assert files.lend().put(large(1, 100)) is None


def test_a_late_write_does_not_reach_the_next_runs_files():
    files = StateFiles.create()
    late = files.lend()
    state = late.put(large(1))
    del files
    gc.collect()
    files = StateFiles.create()
    assert files.lend().path == late.path  # the descriptor has the same number
    assert late.put(large(2)) is None
    with pytest.raises(StatesLostError):
        state.load()


def test_a_task_for_another_node_takes_the_tensors_along():
    files = StateFiles.create()
    task = {3: kept(files, large(5))}
    assert pack_task(task)[0].size < 1000
    assert_same_bits(unpack(pack_task(task, leaves_node=True)[0]), {3: large(5)})

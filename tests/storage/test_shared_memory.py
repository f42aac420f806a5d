import gc
import pickle
import sys
from pathlib import Path

import pytest
import torch

from rayfl.core.tensors import copied
from rayfl.distributed.transport import pack_task, unpack
from rayfl.storage.saved_states import StatesLostError
from rayfl.storage.segments import encode
from rayfl.storage.shared_memory import SharedMemory, forget_shared_files
from rayfl.storage.shared_states import StateSlots, share_state
from tests.support import assert_same_bits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use Ray's object store")


def large(value, size=30_000):
    return {"state/large": torch.full((size,), float(value))}


@pytest.fixture
def slots():
    return StateSlots(SharedMemory())


def kept(slots, state):
    """As a round does it: the reference reaches the driver as a copy."""
    slot = slots.lend(100_000)
    shared = pickle.loads(pickle.dumps(share_state(slot, state)))
    slots.take_back({0: slot}, {0: shared})
    return shared


def test_tensors_of_any_kind_come_back_exactly_and_in_name_order(slots):
    base = torch.arange(60_002.0).view(2, -1)
    state = {"z": base.T, "b": base.bfloat16(), "m": base > 2, "n": torch.tensor(7), "e": torch.ones(0, 2)}
    state["g"] = torch.ones(2, requires_grad=True)
    loaded = kept(slots, state).load()
    assert list(loaded) == sorted(state)
    assert_same_bits(loaded, copied(state))


def test_a_slot_is_lent_again_only_when_its_state_is_no_longer_used(slots):
    states = [kept(slots, large(number)) for number in range(80)]
    assert len({state.slot.file for state in states}) > 1
    freed = {state.slot for state in states[::2]}
    del states[::2]
    assert {kept(slots, large(-1)).slot for _ in range(80)} <= freed
    assert [int(state.load()["state/large"][-1]) for state in states] == list(range(1, 80, 2))


def test_loaded_tensors_outlast_their_slot(slots):
    loaded = kept(slots, large(1)).load()
    kept(slots, large(2))
    assert_same_bits(loaded, large(1))


def test_a_slot_whose_task_never_answered_is_not_lent_again(slots):
    lost = slots.lend(100_000)
    assert lost not in {kept(slots, large(1)).slot for _ in range(40)}


def test_a_slot_counts_with_the_largest_state_that_it_has_held(slots):
    kept(slots, large(1, 90_000))
    assert kept(slots, large(2)).memory == 4 * 90_000


def test_a_free_slot_is_not_lent_for_more_than_it_holds():
    memory = SharedMemory()
    memory.release(small := memory.lend(1000))
    assert memory.lend(small.room + 1).room > small.room


@pytest.mark.parametrize("size", [100, 1_000_000])
def test_a_state_that_is_small_or_does_not_fit_is_left_to_the_answer(slots, size):
    assert share_state(slots.lend(100_000), large(1, size)) is None


def test_a_late_write_does_not_reach_the_next_runs_files():
    memory = SharedMemory()
    late = memory.lend(100_000)
    state = share_state(late, large(1))
    del memory
    gc.collect()
    memory = SharedMemory()
    assert memory.lend(100_000).file.path == late.file.path  # the descriptor has the same number
    assert share_state(late, large(2)) is None
    with pytest.raises(StatesLostError):
        state.load()


def test_a_process_that_forgets_the_files_no_longer_holds_their_memory(slots):
    state = kept(slots, large(1))

    def is_mapped():
        return f" {state.slot.file.inode} " in Path("/proc/self/maps").read_text()

    assert is_mapped()
    forget_shared_files()
    assert not is_mapped()
    assert_same_bits(state.load(), large(1))


def test_a_task_for_another_node_takes_the_tensors_along(slots):
    task = {3: kept(slots, large(5))}
    assert pack_task(task)[0].size < 1000
    assert_same_bits(unpack(pack_task(task, leaves_node=True)[0]), {3: large(5)})


def test_a_shared_state_has_the_record_of_its_tensors(slots):
    state = kept(slots, large(1, 30_001) | {"a": torch.tensor(True), "z": torch.ones(0, 2).double()})
    assert b"".join(state.record()) == encode(state.load())


def test_under_a_limit_on_file_sizes_a_state_is_left_to_the_answer(slots):
    resource = pytest.importorskip("resource")
    limits, descriptors = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        len(list(Path("/proc/self/fd").iterdir())),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        slot = slots.lend(100_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert share_state(slot, large(1)) is None
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors

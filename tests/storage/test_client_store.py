import errno
import gc
import tempfile
import threading
from itertools import count
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rayfl
from rayfl.simulation import plan
from rayfl.simulation.rounds import first_state
from rayfl.simulation.training import TrainTask
from rayfl.storage import segments
from rayfl.storage.client_store import ClientStore
from rayfl.storage.folder import RunFolder
from rayfl.storage.saved_states import memory_of
from rayfl.storage.segments import Segments, decode, encode
from tests.support import MLP, RANDOM, Simulation, assert_same_bits, small

CLIENTS = 12
SIZES = st.dictionaries(st.integers(0, CLIENTS - 1), st.integers(0, 300), max_size=6)
STEPS = st.lists(st.tuples(st.lists(SIZES, max_size=3), st.sampled_from(["commit", "discard", "flush"])))


def test_a_record_holds_tensors_of_any_kind():
    base = torch.arange(6.0).view(2, 3)
    tensors = {
        "turned": base.T,
        "empty": torch.ones(0, 2),
        "flag": torch.tensor(True),
        "a/é": base.bfloat16(),
    }
    assert_same_bits(decode(encode(tensors)), tensors)


@given(STEPS, st.sampled_from([0, 3000, 10**9]))
def test_the_store_acts_as_a_dict_within_any_budget(steps, budget):
    with tempfile.TemporaryDirectory() as folder:
        store, expected, flushed = ClientStore(CLIENTS, Segments(Path(folder)), budget), {}, []
        for number, (batches, action) in enumerate(steps):
            drafts = {}
            for sizes in batches:
                states = {c: {"x": torch.full((n,), number + c / 16)} if n else {} for c, n in sizes.items()}
                store.draft(states)
                drafts |= states
                assert store.memory <= budget
            assert_same_bits({client: store.drafted(client) for client in drafts}, drafts)
            assert_same_bits(dict(store), expected)
            if action == "discard":
                store.discard_drafts()
                continue
            store.commit()
            expected = {client: state for client, state in (expected | drafts).items() if state}
            if action == "flush":  # it goes on beside the next steps
                store.flush(lambda index, then=expected: flushed.append((index, then)))
            store.write_ahead()
        store.wait()
        assert_same_bits(dict(store), expected)
        for index, then in flushed:
            reopened = ClientStore(CLIENTS, Segments(Path(folder)))
            reopened.adopt(index)
            assert_same_bits(dict(reopened), then)
        assert store.memory == sum(map(memory_of, store._recent.values()))


def test_rounds_go_on_while_a_checkpoint_is_written_which_holds_the_state_of_its_own_round(
    tmp_path, monkeypatch
):
    simulation, may_write = many_clients(clients_per_round=60), threading.Event()
    checkpoints = stored(simulation, tmp_path, 10**9)
    monkeypatch.setattr("rayfl.storage.client_store.encode", lambda t: may_write.wait(60) and encode(t))
    first, visits = simulation.play().state.fingerprint(), simulation.state.visits.tolist()
    checkpoints.begin_saving(simulation.state, simulation.log)
    third = simulation.play(2).state.fingerprint()
    assert not checkpoints.paths()

    may_write.set()
    simulation.state.clients.wait()
    state, log = RunFolder(tmp_path).checkpoints.restore(pytest.fail)
    assert (state.fingerprint(), state.visits.tolist(), len(log)) == (first, visits, 1)
    checkpoints.save(simulation.state, simulation.log)
    assert RunFolder(tmp_path).checkpoints.restore(pytest.fail)[0].fingerprint() == third


def test_once_states_have_spilled_the_next_ones_are_written_before_they_have_to_go(tmp_path, monkeypatch):
    state, writers = {"x": torch.ones(100)}, []
    store = ClientStore(100, Segments(tmp_path), 20 * memory_of(state))
    monkeypatch.setattr(
        "rayfl.storage.client_store.encode", lambda t: writers.append(threading.current_thread()) or encode(t)
    )
    for first in range(0, 100, 5):
        store.draft(dict.fromkeys(range(first, first + 5), state))
        store.commit()
        store.write_ahead()
        store.wait()
    assert (writers.count(threading.current_thread()), len(writers)) == (5, 90)


def test_the_budget_and_the_cut_into_tasks_change_no_bit(run, monkeypatch):
    experiment = small(RANDOM, algorithm="scaffold", personalize={"name": "ft", "epochs": 1})
    roomy = run(experiment)
    monkeypatch.setattr(plan, "TASK_BYTES", 1)
    for budget in (0, 0.01):
        tight = run(small(experiment.to_dict(), {"runtime.state_memory_mb": budget}))
        assert (tight.fingerprint, tight.results) == (roomy.fingerprint, roomy.results)


def many_clients(**settings):
    data = {"data.source.samples": 1000, "data.partition": {"clients": 100}, "engine.cohort_size": 1}
    return Simulation.of(small(MLP, data, algorithm="local", **settings))


def stored(simulation, folder, budget):
    checkpoints = RunFolder(folder).checkpoints
    simulation.state = first_state(simulation.job, checkpoints.new_store(100, budget))
    return checkpoints


def test_a_checkpoint_writes_only_the_clients_that_changed_and_the_disk_stays_bounded(tmp_path, monkeypatch):
    simulation, written = many_clients(clients_per_round=4), []
    checkpoints = stored(simulation, tmp_path, 10**9)
    monkeypatch.setattr("rayfl.storage.client_store.encode", lambda t: written.append(1) or encode(t))
    for round in range(1, 61):
        checkpoints.save(simulation.play().state, simulation.log)
        assert len(written) == 4 * round

    live = sum(len(encode(state)) for state in simulation.state.clients.values())
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.states"))
    assert on_disk < 2 * live < 4 * 60 * live / len(simulation.state.clients)
    state, _ = RunFolder(tmp_path).checkpoints.restore(pytest.fail)
    assert state.fingerprint() == simulation.state.fingerprint()


def test_the_drivers_memory_does_not_grow_with_the_rounds_size(tmp_path, monkeypatch):
    def most_alive(participants):
        simulation, calls, found = many_clients(clients_per_round=participants), count(), []
        stored(simulation, tmp_path / str(participants), 5 * memory_of(simulation.job.initial))
        shape = simulation.job.initial["head.weight"].shape

        def counting(task, *arguments):
            if next(calls) % 5 == 4:
                alive = (o for o in gc.get_objects(0) + gc.get_objects(1) if type(o) is torch.Tensor)
                found.append(sum(tensor.shape == shape for tensor in alive))
            return train(task, *arguments)

        monkeypatch.setattr(TrainTask, "__call__", counting)
        gc.collect(1)
        gc.disable()  # so the young generations hold all that the round makes, and little else
        try:
            simulation.play()
        finally:
            gc.enable()
        return max(found)

    train = TrainTask.__call__
    monkeypatch.setattr(plan, "TASK_BYTES", 4000)
    assert 0 < most_alive(100) < most_alive(20) + 10


def test_damaged_client_states_send_the_run_back_one_checkpoint(run, monkeypatch):
    experiment, notices = small({"runtime.checkpoint_seconds": 0}, algorithm="fedper"), []
    first = run(experiment)
    newest = max(first.path.rglob("*.states"))
    newest.write_bytes(newest.read_bytes()[:-1])
    monkeypatch.setattr("rayfl.report.terminal.Display.notice", lambda _, text: notices.append(text))
    assert run(experiment, out=first.path).fingerprint == first.fingerprint
    assert f"{newest} is damaged (a checksum is wrong). Going back to round 2." in notices


@pytest.mark.parametrize("writer", ["states", "checkpoint"])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(writer, run, tmp_path, monkeypatch):
    experiment = small({"runtime.checkpoint_seconds": 0}, algorithm="fedper")
    out, append = tmp_path / "out", Segments.append

    def is_full():
        return (out / "checkpoints/round-00000002.safetensors").exists()

    def records(given):
        for record in given:
            yield record
            if is_full():
                raise OSError(errno.ENOSPC, "No space left on device")

    def save_file(tensors, path, metadata, save=rayfl.storage.checkpoints.save_file):
        if is_full():
            path.write_bytes(b"half")
            raise Exception(f"I/O error: No space left on device (os error {errno.ENOSPC})")
        save(tensors, path, metadata)

    with monkeypatch.context() as patch:
        if writer == "states":
            patch.setattr(segments.Segments, "append", lambda self, given, *_: append(self, records(given)))
        else:
            patch.setattr("rayfl.storage.checkpoints.save_file", save_file)
        with pytest.raises(rayfl.RunError, match=f"^there is no room left on the disk that holds {out}"):
            run(experiment, out=out)
    assert (rayfl.load(out).status, rayfl.load(out).summary["rounds"]) == ("failed", 2)
    assert run(experiment, out=out).fingerprint == run(experiment).fingerprint


def test_what_a_killed_run_had_spilled_is_deleted_and_other_hardware_is_noticed(run):
    first = run(small(algorithm="fedper"))
    before, folder = set(first.path.rglob("*.states")), RunFolder(first.path)
    (first.path / "checkpoints/clients/00000099.states").write_bytes(b"half a round")
    summary = folder.read_summary()
    summary.hardware["devices"] = ["Some GPU"]
    folder.write_summary(summary)
    again = run(small(algorithm="fedper"), out=first.path)
    assert set(first.path.rglob("*.states")) == before
    assert "Resumed on other hardware (Some GPU" in again.summary["notices"][-1]

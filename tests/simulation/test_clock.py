import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

import rayfl
from rayfl.core.errors import InputError
from rayfl.data.speed_table import read_speeds
from rayfl.simulation.clock import SimulatedClock
from rayfl.storage.yaml_files import dump_yaml
from tests.simulation.support import EVERYONE, begun, column, shifting, write_speeds
from tests.support import MLP, simulate, small

MODEL_BYTES = 1984
SECONDS = np.array([5, 1, 7, 3, 2, 6, 4])


@pytest.fixture
def table(tmp_path):
    """Client i takes `SECONDS[i]` for an epoch."""
    return write_speeds(tmp_path / "speeds.csv", SECONDS / begun().job.federation.train.sizes())


@pytest.mark.parametrize(
    "changes", [{}, {"conditions": {"availability": 0.7, "dropout": 0.3, "stragglers": 0.5}}]
)
def test_a_clock_alone_changes_no_weight(changes):
    timed, plain = simulate(changes, clock={}, rounds=8), simulate(changes, rounds=8)
    assert timed.state.fingerprint() == plain.state.fingerprint()
    assert column(timed, "bytes_down") == column(plain, "bytes_down")


@pytest.mark.parametrize(
    ("changes", "passes", "travelling"),
    [
        ({}, 1, 2 * MODEL_BYTES),
        ({"train.epochs": 3}, 3, 2 * MODEL_BYTES),
        ({"algorithm": "ditto"}, 2, 2 * MODEL_BYTES),
        ({"algorithm": "scaffold"}, 1, 4 * MODEL_BYTES),
        ({"algorithm": "local"}, 1, 0),
        ({"compression": "quantize"}, 1, MODEL_BYTES + MODEL_BYTES / 4 + 4 * 8),
        ({"conditions": {"stragglers": 1, "straggler_work": 0.25}}, 0.25, 2 * MODEL_BYTES),
    ],
)
def test_a_round_lasts_as_long_as_its_slowest_clients_work_and_bytes(changes, passes, travelling):
    simulation = begun(EVERYONE, changes, clock={"sample_seconds": 0.1, "bandwidth_mb": 0.001, "spread": 0})
    length = 0.1 * passes * simulation.job.federation.train.sizes().max() + travelling / 1000
    assert column(simulation.play(2), "simulated_seconds") == pytest.approx([length, 2 * length])


def test_drawn_speeds_have_their_median_and_spread():
    seconds, bandwidth = SimulatedClock(bandwidth_mb=2, bandwidth_spread=1).drawn_speeds(0, 40_000)
    assert (np.median(seconds), np.log(seconds).std()) == pytest.approx((0.005, 0.6), rel=0.02)
    assert (np.median(bandwidth), np.log(bandwidth).std()) == pytest.approx((2, 1), rel=0.02)


def test_a_late_client_keeps_its_state_and_its_download_counts(table):
    simulation = begun(EVERYONE, shifting(), clock={"table": table, "deadline": 3.5}).play(2)
    visits = [simulation.client_state(client).get("visits", 0) for client in range(7)]
    assert visits == simulation.state.visits.tolist() == [0, 2, 0, 2, 2, 0, 0]
    row = simulation.log[1]
    assert (row["participants"], row["late"], row["simulated_seconds"]) == (3, 4, 7)
    assert (row["bytes_up"], row["bytes_down"]) == (3 * MODEL_BYTES, 7 * MODEL_BYTES)


def test_a_deadline_that_all_meet_is_not_waited_for(table):
    assert column(begun(EVERYONE, clock={"table": table, "deadline": 7}).play(), "late") == [0]
    assert column(begun(EVERYONE, clock={"table": table, "deadline": 9}).play(), "simulated_seconds") == [7]


def test_time_passes_in_a_round_in_which_all_are_late(table):
    simulation = begun(clients_per_round=1, clock={"table": table, "deadline": 1.5}).play(6)
    assert 0 in (counts := column(simulation, "participants"))
    assert simulation.log[-1]["simulated_seconds"] == sum(1 if count else 1.5 for count in counts)


def test_over_selection_keeps_the_first_to_finish(table):
    simulation = begun(clients_per_round=3, clock={"table": table, "over_select": 1.5}).play()
    sampled = np.flatnonzero(begun(clients_per_round=5).play().state.visits)
    first = sampled[SECONDS[sampled].argsort()[:3]]
    assert set(np.flatnonzero(simulation.state.visits)) == set(first)
    [row] = simulation.log
    assert (row["simulated_seconds"], row["late"], row["bytes_down"]) == (
        SECONDS[first].max(),
        2,
        5 * MODEL_BYTES,
    )


def test_the_time_to_a_target_is_that_of_its_round(run):
    result = run(small(MLP, {"eval": {"every": 1, "target": 0.4}}, clock={}, rounds=12))
    training, times = result.summary["training"], result.rounds["simulated_seconds"].to_pylist()
    assert training["simulated_seconds_to_test_target"] == times[int(training["rounds_to_test_target"]) - 1]
    assert training["simulated_seconds_to_test_target"] < training["simulated_seconds"] == times[-1]


def test_a_table_is_relative_to_the_experiment_may_move_and_may_not_change(table, tmp_path):
    (tmp_path / "a.yaml").write_text(dump_yaml(small(MLP).to_dict() | {"clock": {"table": "speeds.csv"}}))
    rayfl.run(tmp_path / "a.yaml", tmp_path / "out", quiet=True)
    (tmp_path / "moved").mkdir()
    moved = {"clock.table": shutil.move(table, tmp_path / "moved"), "rounds": 4}
    assert len(rayfl.run(tmp_path / "a.yaml", tmp_path / "out", overrides=moved, quiet=True).rounds) == 4
    write_speeds(tmp_path / "moved/speeds.csv", SECONDS)
    with pytest.raises(InputError, match=r"clock\.table: its contents have changed"):
        rayfl.run(tmp_path / "a.yaml", tmp_path / "out", overrides=moved, quiet=True)


def speeds_in(path):
    seconds, bandwidth, _ = read_speeds(path, np.array(["7", "8"]), np.arange(2))
    return seconds.tolist(), bandwidth.tolist()


def test_each_kind_of_table_gives_the_same_speeds(tmp_path):
    columns = {"bandwidth_mb": [2, 0.5], "client": [8, 7], "device": ["a", "b"], "sample_seconds": [0.25, 3]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    workbook = Workbook()
    for row in (list(columns), *zip(*columns.values(), strict=True)):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    (tmp_path / "a.csv").write_text(
        "Speeds\n\nClient;Sample seconds;Bandwidth MB\n8;0,25;2\n7;3;0,5\n", "utf-16"
    )
    for name in ("a.parquet", "a.xlsx", "a.csv"):
        assert speeds_in(tmp_path / name) == ([3, 0.25], [0.5, 2])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("7,1,1", "no row for these clients: 8"),
        ("7,1,1\n8,1,1\n7,2,2", "several rows for the client '7'"),
        ("7,1,1\n8,-1,1", "row 3, column 'sample_seconds' needs a number above 0"),
        ("7,1,1\n8,1,", "row 3, column 'bandwidth_mb' needs a number above 0"),
        ("7,1,fast\n8,1,slow", "column 'bandwidth_mb' does not hold a number"),
        ("7,1,1\n8,slow,1", "row 3, column 'sample_seconds' has 'slow', but it must be a number"),
        ("7,1,1\n8,1,1\n9,1,slow", "row 4, column 'bandwidth_mb' .* among numbers. Correct it.\n"),
    ],
)
def test_a_wrong_table_is_refused_with_the_place(rows, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"client,sample_seconds,bandwidth_mb\n{rows}")
    with pytest.raises(InputError, match=message):
        speeds_in(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clock.deadline": 1e-4}, "no client can finish.*The fastest client takes"),
        ({"clock": {"table": "a.csv", "spread": 1}}, "spread does nothing beside a table"),
        ({"clock.table": "absent.csv"}, "there is no file"),
        ({"clock.sample_seconds": 1e12}, "Check the units"),
        ({"clock.over_select": 2} | EVERYONE, "every client takes part already"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        begun(changes)

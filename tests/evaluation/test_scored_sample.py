"""`eval.clients`."""

import numpy as np
import pytest

from rayfl.report.table import table_notes
from tests.data.support import numbered
from tests.support import MLP, Simulation, assert_same_bits, small

MANY = MLP | {"data.source.samples": 600, "data.partition": {"name": "iid", "clients": 20}}
SAMPLE = {"eval.clients": 6}


def by_client(table, *columns):
    rows = table.to_pylist()
    return {(row["method"], row["split"], row["client"]): [row[name] for name in columns] for row in rows}


@pytest.mark.parametrize("algorithm", ["fedavg", "fedper"])
def test_a_sampled_client_has_the_scores_that_it_has_among_all(run, algorithm):
    settings = {"algorithm": algorithm, "personalize": "ft", "engine": "loop"}
    whole, sampled = run(small(MANY, settings)), run(small(MANY, SAMPLE, settings))
    columns = ("score", "samples", "train_samples", "visits", "staleness")
    found = by_client(sampled.clients, *columns)
    assert len({client for _, _, client in found}) == 6
    assert found.items() <= by_client(whole.clients, *columns).items()
    assert sampled.fingerprint == whole.fingerprint
    scores = [row[0] for (method, split, _), row in found.items() if (method, split) == ("ft", "test")]
    assert sampled.results["ft"]["test"]["local"] == pytest.approx(sum(scores) / 6)
    assert list(table_notes(sampled)) == ["The scores are those of a fixed sample: 6 of the 20 clients."]
    assert not list(table_notes(whole))


def test_the_central_score_still_has_every_row(run, tmp_path):
    numbered(tmp_path / "data" / "train.npz", np.arange(400) % 4)
    numbered(tmp_path / "data" / "test.npz", np.arange(60) % 4)
    files = {"data.source": str(tmp_path / "data")}
    whole, sampled = run(small(MANY, files)), run(small(MANY, files, SAMPLE))
    assert sampled.results["fedavg"]["test"]["central"] == whole.results["fedavg"]["test"]["central"]


def test_every_seed_is_scored_on_the_same_clients():
    first, second = (Simulation.of(small(MANY, SAMPLE, seed=seed)).job.scored for seed in (0, 1))
    assert first.tolist() == second.tolist() != list(range(6))


def test_new_clients_have_a_sample_of_their_own(run):
    result = run(small(MANY, SAMPLE, new_clients=8))
    is_new = [row["new"] for row in result.clients.to_pylist() if row["split"] == "test"]
    assert sorted(is_new) == [False] * 6 + [True] * 6
    assert "12 of the 20" in next(table_notes(result))


def test_a_sample_of_all_is_no_sample(run):
    assert run(small(MANY, {"eval.clients": 50})).results == run(small(MANY)).results


def test_diagnostics_name_the_sampled_clients(run):
    result = run(small(MANY, SAMPLE, {"eval.diagnostics": {"name": "tsne", "clients": 3}}))
    scored = list(dict.fromkeys(result.clients["client"].to_pylist()))
    assert list(dict.fromkeys(result.table("tsne")["client"].to_pylist())) == scored[:3]


def test_a_client_outside_the_sample_can_be_loaded(run):
    settings = {"personalize": "ft", "engine": "loop"}
    whole, sampled = run(small(MANY, settings)), run(small(MANY, SAMPLE, settings))
    outside = min(set(whole.clients["client"].to_pylist()) - set(sampled.clients["client"].to_pylist()))
    ours, theirs = (one.model(outside, "ft") for one in (sampled, whole))
    assert_same_bits(ours.state_dict(), theirs.state_dict())


def test_the_label_map_says_that_it_shows_the_sample(run):
    page = run(small(MANY, SAMPLE, report=True)).path / "report.html"
    assert "They are the scored sample, of 20 clients in all." in page.read_text("utf-8")

"""The table in docs/methods.md says what each algorithm does when it runs."""

import re
from pathlib import Path

import pytest
import yaml

from rayfl.algorithms import ALGORITHMS
from rayfl.core.uploads import Totals
from rayfl.simulation.devices import repeatable
from rayfl.simulation.rounds import conclude
from tests.backbones import adapting
from tests.support import ON_ADAPTERS, Simulation, small

DOCS = Path(__file__).parents[2] / "docs"
TABLE = (
    (DOCS / "methods.md").read_text("utf-8").partition("|---|---|---|---|---|---|\n")[2].partition("\n\n")[0]
)
ROWS = {
    name.strip(" `"): [cell.strip() for cell in cells]
    for name, *cells in (line.split("|")[1:-1] for line in TABLE.splitlines())
}
TINY = {
    "data.partition.clients": 2,
    "data.source.samples": 24,
    "clients_per_round": 2,
    "train.batch_size": 64,
}


def quoted(cell):
    return set(re.findall(r"`(\w+)`", cell))


def test_it_has_every_algorithm():
    assert list(ROWS) == list(ALGORITHMS.entries)


@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_true(name, monkeypatch, backbones):
    shared, private, options, engine, paper = ROWS[name]
    entry, uploads, add = ALGORITHMS.entries[name], {}, Totals.add

    def noting(totals, client, key, upload):
        uploads.setdefault(key, set()).update(upload.formed())
        add(totals, client, key, upload)

    monkeypatch.setattr(Totals, "add", noting)
    setting = adapting(backbones("vit")) if name in ON_ADAPTERS else TINY
    simulation = Simulation.of(small(setting, {"engine": "auto"}, algorithm=name)).play(3)
    job, layout = simulation.job, simulation.job.network.layout
    if job.algorithm.concludes:
        with repeatable(job):
            conclude(job, simulation.state, simulation.executor)

    groups = quoted(shared) & layout.groups.keys()
    assert quoted(shared) - groups == uploads.keys() - groups - {"weights"}
    sent = set().union(*uploads.values()) & layout.roles.keys()
    assert sent == (set(layout.select(*groups)) if groups else set(layout.select()) - job.private)
    states = (simulation.client_state(client) for client in simulation.state.clients)
    assert quoted(private) == set(entry.private).union(*states)

    defaults = {key: field.default for key, field in entry.model_fields.items()}
    defaults = {key: value for key, value in defaults.items() if key not in ("name", "weighting", "server")}
    if page := re.search(r"\((\w+\.md)\)", options):
        assert defaults.keys() <= quoted((DOCS / page[1]).read_text("utf-8"))
    else:
        assert {
            key: yaml.safe_load(value) for key, value in re.findall(r"`(\w+)` ([^,]+)", options)
        } == defaults
    assert (engine, paper) == (job.engine.name, vars(entry).get("paper", ""))

"""The tables in docs/methods.md say what each algorithm does when it runs."""

import pytest
import yaml

from rayfl.algorithms import ALGORITHMS
from rayfl.core.uploads import Totals
from rayfl.simulation.devices import repeatable
from rayfl.simulation.rounds import conclude
from tests.backbones import adapting
from tests.doc_pages import quoted, read_page, section, tables_in
from tests.support import ON_ADAPTERS, Simulation, small

PAGE = read_page("docs/methods.md")
[OVERVIEW], [OPTIONS], [TRAFFIC] = (
    tables_in(section(PAGE, heading))
    for heading in ("Algorithms", "Options of the algorithms", "What each algorithm sends and keeps")
)
PAPERS = {name.strip("`"): paper for name, _, paper in OVERVIEW}
ROWS = {name.strip("`"): cells for name, *cells in TRAFFIC}
# The families whose options are on a page of their own, by the start of their names.
OWN_PAGES = {"fedpft": "fedpft", "fedpews": "fedpews", "feddpa": "feddpa", "fedlora": "feddpa"}
TINY = {
    "data.partition.clients": 2,
    "data.source.samples": 24,
    "clients_per_round": 2,
    "train.batch_size": 64,
}


def test_they_have_every_algorithm():
    assert list(PAPERS) == list(ROWS) == list(ALGORITHMS.entries)


@pytest.mark.parametrize("name", ALGORITHMS.entries)
def test_the_paper_and_the_options_are_true(name):
    entry = ALGORITHMS.entries[name]
    assert PAPERS[name] == vars(entry).get("paper", "None")
    defaults = {key: field.default for key, field in entry.model_fields.items()}
    defaults = {key: value for key, value in defaults.items() if key not in ("name", "weighting", "server")}
    if pages := [page for family, page in OWN_PAGES.items() if name.startswith(family)]:
        assert defaults.keys() <= quoted(read_page(f"docs/{pages[0]}.md"))
    else:
        rows = [row for row in OPTIONS if row[0] == f"`{name}`"]
        assert {option.strip("`"): yaml.safe_load(value) for _, option, value, _ in rows} == defaults


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_true(name, monkeypatch, backbones):
    shared, private = ROWS[name]
    uploads, add = {}, Totals.add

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
    if "models" in uploads or name == "fedpm":  # the parameters travel in another form
        assert sent <= set(layout.buffers())
    else:
        assert sent == (set(layout.select(*groups)) if groups else set(layout.select()) - job.private)
    states = (simulation.client_state(client) for client in simulation.state.clients)
    assert quoted(private) == set(job.algorithm.private).union(*states)

"""The manual names everything, its links lead somewhere, and its lines are short.

test_doc_examples.py runs its examples.
"""

import re

import pytest
import typer

import rayfl
from rayfl.algorithms import ALGORITHMS
from rayfl.algorithms.server_optimizers import SERVER_OPTIMIZERS
from rayfl.cli import app
from rayfl.config.schema import Evaluation, Runtime
from rayfl.core.training import Training
from rayfl.engine.choice import EngineSettings
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.evaluation.metrics import METRICS
from rayfl.models import MODELS
from rayfl.models.tasks import TASKS
from rayfl.personalize import PERSONALIZERS
from rayfl.simulation.asynchronous import ASYNCHRONIES
from rayfl.simulation.attacks import ATTACKS
from rayfl.simulation.clock import SimulatedClock
from rayfl.simulation.compression import COMPRESSORS
from rayfl.simulation.conditions import Conditions
from rayfl.simulation.privacy import Privacy
from rayfl.simulation.robust_rules import AGGREGATION_RULES
from rayfl.simulation.sampling_rules import SAMPLING_RULES
from tests.doc_pages import PAGES, ROOT, parse, quoted, read_page, section

LONGEST_LINE = 120


def named_in(*pages):
    return quoted("".join(read_page(f"docs/{page}.md") for page in pages))


def names(*tables):
    entries = {name: entry for table in tables for name, entry in table.entries.items()}
    return {*entries, *(option for entry in entries.values() for option in entry.model_fields)} - {"name"}


def test_every_key_method_and_option_is_documented():
    keys = {
        key
        for part in (rayfl.Experiment, Training, Evaluation, EngineSettings, Runtime, Conditions)
        for key in part.model_fields
    }
    assert keys | names(MODELS, TASKS) <= named_in("experiments", "feddpa", "encoders")
    assert names(ALGORITHMS, SERVER_OPTIMIZERS, PERSONALIZERS) <= named_in(
        "methods", "fedpft", "fedpews", "feddpa"
    )
    assert names(DIAGNOSTICS) | set(METRICS) <= named_in("metrics")


@pytest.mark.parametrize(
    ("page", "known"),
    [
        ("privacy", set(Privacy.model_fields)),
        ("compression", names(COMPRESSORS)),
        ("robustness", names(AGGREGATION_RULES, ATTACKS)),
        ("time", names(ASYNCHRONIES) | set(SimulatedClock.model_fields)),
        ("sampling", names(SAMPLING_RULES)),
    ],
)
def test_every_option_of_the_rounds_is_on_its_page(page, known):
    assert known <= named_in(page)


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


def test_every_command_has_an_example_and_its_flags():
    page, group = read_page("docs/commands.md"), typer.main.get_command(app)
    assert set(re.findall(r"(?m)^## rayfl (\w+)$", page)) == set(group.commands)
    assert flags_of(group) <= set(re.findall(r"`(--[\w-]+)", section(page, "Commands")))
    for name, command in group.commands.items():
        text = section(page, f"rayfl {name}")
        assert f"```sh\nrayfl {name}" in text
        assert set(re.findall(r"`(--[\w-]+)", text)) == flags_of(command), name


def links_in(text):
    inline = [child for token in parse(text) for child in token.children or ()]
    targets = [child.attrGet("href") or child.attrGet("src") for child in inline]
    return [target for target in targets if target and not target.startswith(("http:", "https:"))]


def anchors_in(text):
    """As GitHub makes them from the headings."""
    tokens = parse(text)
    headings = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in links_in(read_page(page)):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors_in(read_page(target))):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES)
def test_lines_of_prose_are_short(page):
    text = read_page(page)
    prose = {n for token in parse(text) if token.type == "paragraph_open" for n in range(*token.map)}
    lines = text.splitlines()
    assert [n + 1 for n in sorted(prose) if len(lines[n]) > LONGEST_LINE] == []


def test_the_readme_links_to_every_page_of_the_manual():
    linked = {link.partition("#")[0] for link in links_in(read_page("README.md"))}
    assert {page for page in PAGES if page.startswith("docs/")} <= linked

"""The reference pages name everything, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import rayfl
from rayfl.algorithms import ALGORITHMS
from rayfl.algorithms.server_optimizers import SERVER_OPTIMIZERS
from rayfl.config.schema import Evaluation, Runtime
from rayfl.core.training import Training
from rayfl.engine.choice import EngineSettings
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.evaluation.metrics import METRICS
from rayfl.models import MODELS
from rayfl.models.tasks import TASKS
from rayfl.personalize import PERSONALIZERS
from rayfl.simulation.conditions import Conditions
from tests.support import simulate

ROOT = Path(__file__).parents[1]


def named_in(*pages):
    return set(re.findall(r"`(\w+)`", "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)))


def names(*tables):
    entries = {name: entry for table in tables for name, entry in table.entries.items()}
    return {*entries, *(option for entry in entries.values() for option in entry.model_fields)} - {"name"}


def test_every_key_method_and_option_is_documented():
    keys = {
        key
        for part in (rayfl.Experiment, Training, Evaluation, EngineSettings, Runtime, Conditions)
        for key in part.model_fields
    }
    assert keys | names(MODELS, TASKS) <= named_in("experiments", "feddpa")
    assert names(ALGORITHMS, SERVER_OPTIMIZERS, PERSONALIZERS) <= named_in(
        "methods", "fedpft", "fedpews", "feddpa"
    )
    assert names(DIAGNOSTICS) | set(METRICS) <= named_in("metrics")


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_example_algorithm_runs(tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.S)
    (tmp_path / "own.py").write_text(code)
    simulation = simulate(algorithm={"name": f"{tmp_path}/own.py:HeadFirst", "head_epochs": 1}, rounds=1)
    assert {tuple(simulation.private_weights(c)) for c in simulation.state.clients} == {
        ("head.bias", "head.weight")
    }

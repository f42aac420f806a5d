import os
import subprocess
import sys

import pytest

from rayfl.cli.early_ray import asks_for_private_ray
from tests.support import ENVIRONMENT


@pytest.fixture(autouse=True)
def _no_address(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.mark.parametrize(
    ("text", "overrides", "asks"),
    [
        ("rounds: 3", {}, True),
        ("runtime: {backend: local}", {"runtime.backend": "ray"}, True),
        ("runtime: {backend: local}", {}, False),
        ("rounds: 3", {"runtime.backend": "local"}, False),
        ("runtime: {address: auto}", {}, False),
        ("runtime: {address: ''}", {}, False),
        ("personalize: [{name: ./own.py:Method}]", {}, False),
        ("runtime: {callbacks: ./own.py:Tracker}", {}, True),
        ("runtime: [ray]", {}, False),
        ("rounds: [", {}, False),
    ],
)
def test_only_an_experiment_that_would_start_a_private_ray_gets_one_ahead(text, overrides, asks, tmp_path):
    (file := tmp_path / "experiment.yaml").write_text(text)
    assert asks_for_private_ray(file, overrides) is asks


def test_an_address_in_the_environment_counts_too(tmp_path, monkeypatch):
    (file := tmp_path / "experiment.yaml").write_text("rounds: 3")
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert not asks_for_private_ray(file, {})


def test_a_pipe_is_left_for_the_run_to_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert not asks_for_private_ray(pipe, {})


def test_ray_can_be_launched_before_torch_is_imported():
    code = "import sys, rayfl.cli, rayfl.cli.early_ray, rayfl.distributed.connection; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True).split()
    assert "ray" in modules
    assert "torch" not in modules


def test_an_actor_that_starts_with_the_collector_off_turns_it_on():
    code = "from rayfl.simulation.process import *; gc.disable(); keep_freed_memory(); print(gc.isenabled())"
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True) == "True\n"

"""The files in tuning/, and the examples in docs/tuning.md."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from rayfl.config.space import Range
from rayfl.config.sweep_reading import experiment_of, read_sweep
from rayfl.config.sweep_schema import Sweep
from rayfl.tune.searches import random_points
from tests.tune.support import ROOT, grid, rows

FILES = sorted((ROOT / "tuning").glob("*.yaml"))
PAGE = (ROOT / "docs/tuning.md").read_text("utf-8")

SMALL = {"runtime.backend": "local", "rounds": 2, "trials": 1, "model.hidden": [8], "engine": "loop"}
SMALL |= {"report": False}
DIGITS = {"data.partition.clients": 3, "train.batch_size": 256}
CLUSTERS = {"data.source.samples": 160, "algorithm.warmup_rounds": 1}
SMALLER = {
    "clipping_norm": {},
    "fedpft": DIGITS,
    "learning_rate": DIGITS | {"scheduler": None},
    "mask_threshold": CLUSTERS,
    "pft_methods": DIGITS | {"personalize.epochs": 6},
    "sparsity": DIGITS | {"rounds": 5},
    "warmup": {"data.source.samples": 160, "methods.fedpews.space.algorithm.warmup_rounds": grid(1, 2)},
}


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_small_form_runs_and_every_full_trial_is_valid(tune, file, backbones):
    if file.stem == "feddpa":
        smaller = {"model.backbone": str(backbones("gpt2")), "data.source.samples": 10, "rounds": 1}
        result = tune(file, overrides=smaller | {"runtime.backend": "local", "trials": 1, "report": False})
    else:
        result = tune(file, overrides=SMALL | SMALLER[file.stem])
    assert set(rows(result.trials, "status")) == {"finished"}
    full = read_sweep(file)
    assert list(result.best) == list(full.methods)
    for label in full.methods:
        for point in random_points(full.space_of(label), full.trials_of(label), 0):
            experiment = experiment_of(full, label, point)
            assert experiment.algorithm.warmup(experiment.rounds) < experiment.rounds
    assert f"`{file.name}`" in (ROOT / "tuning/README.md").read_text("utf-8")
    assert "# To scale up:" in file.read_text("utf-8")


@pytest.mark.slow
def test_the_pages_example_runs(study):
    shutil.copytree(ROOT / "examples", "examples")
    Path("sweep.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])
    result = study("sweep.yaml", overrides=SMALL | DIGITS | {"seeds": [1]})
    assert rows(result.results, "method", "status") == [("FedProx", "finished"), ("LP-FT", "finished")]
    for column in (*result.trials.column_names, *result.results.column_names):
        assert f"`{column.partition('/')[0]}{'/' if '/' in column else '`'}" in PAGE


def test_the_page_has_every_key_with_its_default():
    shown = dict(re.findall(r"(?m)^\| `(\w+)` \| (.*?) \|", PAGE.partition("## Keys")[2].partition("##")[0]))
    assert list(shown) == list(Sweep.model_fields)
    defaults = read_sweep({}).to_dict()
    for key, text in shown.items():
        assert text[0] != "`" or yaml.safe_load(text.strip("`")) == defaults[key]
    assert all(f"`{{{kind}: " in PAGE for kind in Range.model_fields)

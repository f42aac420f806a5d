from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rayfl.engine.cohort.program import Program
from rayfl.evaluation import score_task, stacked_panel
from rayfl.evaluation.model_scores import HeldOutRows
from rayfl.models.network import EVALUATION
from rayfl.models.tasks import Classification
from tests.engine.support import Bench, chain
from tests.support import simulate


class Likelihood(Classification):
    """A score that any error in the logits would change."""

    metrics: tuple[str, ...] = ("likelihood",)

    def likelihood(self, output, y):
        return -self.losses(output, y)


@given(
    side=st.integers(4, 8),
    width=st.integers(1, 4),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    groups=st.integers(1, 2),
    sizes=st.lists(st.integers(0, 40), min_size=2, max_size=5).map(tuple),
    count=st.integers(2, 4),
    own=st.sampled_from(["", "0.", "1.", "6."]),
)
def test_stacked_models_score_as_each_does_alone(side, width, kernel, stride, groups, sizes, count, own):
    def model():
        conv = nn.Conv2d(2, groups * width, kernel, stride, padding=1, groups=groups)
        return chain(conv, nn.BatchNorm2d(groups * width), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout())

    bench, random = Bench(model, (2, side, side), sizes), torch.Generator().manual_seed(0)
    network, rows = replace(bench.network, task=Likelihood(), pass_size=16), bench.federation.train
    federation = replace(bench.federation, splits=dict.fromkeys(("train", "val", "test"), rows))
    changed = [name for name, t in bench.start.items() if name.startswith(own) and t.is_floating_point()]
    models = [
        bench.start
        | {n: bench.start[n] + torch.rand(bench.start[n].shape, generator=random) for n in changed}
        for _ in range(count)
    ]
    panel = np.arange(1, len(sizes))
    with bench.typed(), patch.object(stacked_panel, "_ROWS_AT_ONCE", 50):
        together = stacked_panel.panel_scores(
            Program(network, EVALUATION), network, federation, models, panel, "cpu"
        )
        for weights, scores in zip(models, together, strict=True):
            network.load(weights)
            for split in federation.held_out:
                np.testing.assert_allclose(
                    scores[split], HeldOutRows(network, federation, split, panel, "cpu").score()
                )


@pytest.mark.parametrize("label", [None, "lora"])
def test_a_run_uses_it_and_gets_the_same_matrix(label):
    simulation = simulate(
        {"engine.name": "cohort"}, algorithm="fedbn", personalize={"name": "lora", "epochs": 1}
    )
    with patch.object(score_task, "panel_scores", side_effect=stacked_panel.panel_scores) as stacked:
        quick = simulation.score(label).scores()["test"].cross
    with patch.object(score_task, "panel_scores", side_effect=lambda *given: [{} for _ in given[3]]):
        np.testing.assert_array_equal(quick, simulation.score(label).scores()["test"].cross)
    assert stacked.called


@pytest.mark.parametrize(
    "features", ["functional.dropout(self.a(x), 0.1)", "self.norm(self.a(x))", "self.a(torch.relu_(x))"]
)
def test_a_model_that_stacking_would_disturb_is_scored_alone(features, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\nfrom torch import nn\nfrom torch.nn import functional\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.a, self.head = nn.Linear(36, 5), nn.Linear(5, 4)\n"
        f"        self.norm = nn.BatchNorm1d(5, track_running_stats={'norm' not in features})\n"
        "    def forward(self, x):\n"
        "        x = x.flatten(1)\n"
        f"        return self.head({features})\n"
    )
    even = {"data.partition": {"name": "iid", "clients": 7}}
    simulation = simulate(even, algorithm="fedper", model=f"{tmp_path}/net.py:Net", rounds=1)
    with patch.object(score_task, "panel_scores") as stacked:
        assert np.isfinite(simulation.score().scores()["test"].cross).all()
    assert not stacked.called

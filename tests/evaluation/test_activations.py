"""The diagnostic `activations`, after methods that add layers to the model."""

import pytest
import torch

import rayfl
from tests.support import Simulation, small

CLIENT = 3  # of seven, so it owns the neurons 6 and 7 of 14


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("lora", {"personalize": {"name": "lora", "epochs": 2}}),
        ("adapter", {"personalize": {"name": "adapter", "epochs": 2}}),
        ("gpfl", {"algorithm": "gpfl"}),
        ("lora", {"algorithm": "gpfl", "personalize": {"name": "lora", "epochs": 2}}),
    ],
)
def test_it_measures_the_neurons_of_the_model_that_the_experiment_names(method, changes, run):
    experiment = small(
        {"model": {"name": "mlp", "hidden": [14]}, "eval.diagnostics": "activations"}, changes, rounds=1
    )
    result, federation = run(experiment), Simulation.of(experiment).job.federation
    x, _ = federation.samples(federation.splits["test"].of(CLIENT))
    with torch.no_grad():
        sums = result.model(CLIENT, method).body(x).sum(0)
    [row] = [
        row
        for row in result.clients.to_pylist()
        if (row["method"], row["split"], row["client"]) == (method, "test", str(CLIENT))
    ]
    assert row["own_activation"] == pytest.approx(float(sums[6:8].sum() / sums.sum()), rel=1e-4)
    assert row["own_neurons"] == pytest.approx(1 / 7)


def test_a_refusal_names_the_diagnostic_and_no_option_of_fedpews(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.LayerNorm(8), nn.Linear(8, classes))\n"
    )
    with pytest.raises(rayfl.InputError, match=r"activations cannot measure this model: layer 2") as raised:
        Simulation.of(small({"eval.diagnostics": "activations"}, model=f"{tmp_path}/net.py:net"))
    assert "algorithm.dense" not in str(raised.value)

"""What would cost time on a GPU, as the stand-in counts it. docs/gpus.md has the figures."""

import runpy
from dataclasses import astuple
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from rayfl.checking.stand_in.counts import counting
from rayfl.config.reading import read_experiment
from rayfl.engine.cohort.stack import StackedFit
from rayfl.simulation.devices import pick_device
from tests.gpu.support import ALGORITHM_CHANGES, ON_GPU, PERSONALIZER_CHANGES
from tests.support import Simulation, small

pytestmark = pytest.mark.counts

ROOT = Path(__file__).parents[2]
# The shape of a sample, and how many a client has. No count depends on the samples' values.
SHAPES = {"w1": ((1, 28, 28), 60), "w2": ((1, 28, 28), 300), "w3": ((3, 32, 32), 500)}


def round_of(workload, folder, **changes):
    """The counts of its second round, in which the clients have states."""
    file, (shape, samples) = ROOT / "benchmarks" / "workloads" / f"{workload}.yaml", SHAPES[workload]
    clients = read_experiment(file).clients_per_round
    x = np.random.default_rng(0).integers(256, size=(clients * (samples + 1), *shape), dtype=np.uint8)
    np.savez(folder / "data.npz", x=x, y=np.arange(len(x)) % 10)
    data = {"source": str(folder / "data.npz"), "partition": {"name": "iid", "clients": clients}}
    data["split"] = {"val": 0, "test": 1 / (samples + 1)}
    simulation = Simulation.of(read_experiment(file, {"data": data, "runtime.backend": "local"} | changes))
    assert set(simulation.job.federation.train.sizes()) == {samples}
    simulation.play()
    with counting() as counts:
        simulation.play()
    return counts


def launches_of_the_plain_loop(workload):
    """Of its clients' training alone."""
    plain, device = runpy.run_path(ROOT / "benchmarks" / "plain_parts.py"), pick_device(use_gpu=True)
    settings, (shape, samples) = (
        plain["Workload"].read(ROOT / f"benchmarks/workloads/{workload}.yaml"),
        SHAPES[workload],
    )
    x, y = torch.zeros(samples, *shape, device=device), torch.zeros(samples, dtype=torch.int64, device=device)
    model, rows = settings.model().to(device), torch.arange(samples, device=device)
    with counting() as counts:
        plain["fit"](model, x, y, rows, settings.settings["train"])
    return counts.launches * settings.settings["clients_per_round"]


@pytest.mark.parametrize(("workload", "times_fewer"), [("w1", 50), ("w2", 25), ("w3", 4)])
def test_a_round_has_far_fewer_launches_than_the_plain_loops(workload, times_fewer, tmp_path):
    counts, plain = round_of(workload, tmp_path), launches_of_the_plain_loop(workload)
    print(f"{workload}: {counts}; the plain loop has {plain} launches")
    assert counts.launches * times_fewer <= plain
    assert counts.copies <= 10


def test_states_travel_as_one_buffer(tmp_path):
    counts = round_of("w1", tmp_path, algorithm="scaffold")
    print(f"scaffold: {counts}")
    assert counts.copies <= 10


def step_counts(changes, clients, label):
    """The launches of the first step of each stacked fit, added up; and the copies in any of their steps."""
    data = {"source.samples": 20 * clients, "partition": {"name": "iid", "clients": clients}}
    data |= {"split": {"val": 0, "test": 0.1}, "augment": ["flip", "crop"]}
    common = {f"data.{key}": value for key, value in data.items()} | {"clients_per_round": clients}
    common |= {"model": {"name": "mlp", "hidden": [100], "norm": "batch", "dropout": 0.1}, "engine": "auto"}
    own = {key: value for key, value in changes.items() if not key.startswith("model")}
    simulation = Simulation.of(small(ON_GPU, common, own, {"train.batch_size": 9})).play()
    first_steps, copies, run = [], [], StackedFit.run

    def watched(fit, samples, planned):
        marks = []

        def marked(batch):
            marks.append(astuple(counts))
            return samples(batch)

        with counting() as counts:
            fitted = run(fit, marked, planned)
        first_steps.append(marks[1][0] - marks[0][0])
        copies.append(marks[-1][1] - marks[0][1])
        return fitted

    with patch.object(StackedFit, "run", watched):
        simulation.score(label) if label else simulation.play()
    assert first_steps
    return sum(first_steps), sum(copies)


CHANGES = ALGORITHM_CHANGES | PERSONALIZER_CHANGES | {"clipping": {"train.max_grad_norm": 1.0}}


# Of these, the first has one client, and the others take no step.
@pytest.mark.parametrize(
    "name", [name for name in CHANGES if name not in ("centralized", "prior", "knn_per")]
)
def test_a_step_takes_the_whole_cohort_at_once_or_the_docs_say_why_not(name):
    label = name if name in PERSONALIZER_CHANGES else None
    (few, _), (many, copies) = (step_counts(CHANGES[name], clients, label) for clients in (10, 100))
    print(f"{name}: {few} and {many} launches, {copies} copies")
    exceptions = (ROOT / "docs" / "gpus.md").read_text().split("## Methods that gain less")[1].split("##")[0]
    is_named = f"| `{name}` |" in exceptions
    assert (many > 1.2 * few) == is_named
    assert copies == 0

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.core.errors import InputError
from rayfl.data.building import build_federation
from tests.data.support import WHOLE, labels, marks

X, Y = torch.arange(80.0).reshape(40, 2) / 80, torch.arange(40) % 2
SMALL = {
    "rounds": 1,
    "model": {"name": "mlp", "hidden": [4]},
    "engine": "loop",
    "runtime": {"backend": "local"},
}


class Items(Dataset):
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


class Stream(IterableDataset):
    def __iter__(self):
        buffer = torch.empty(2)
        return ((buffer.copy_(x), int(y)) for x, y in zip(X, Y, strict=True))


def build(source, **data):
    return build_federation(read_experiment({"data": {"source": source, **data}}).data)


@pytest.mark.parametrize(
    "source",
    [
        TensorDataset(X, Y),
        Stream(),
        (X.clone().requires_grad_(), Y),
        [X.tolist(), Y.tolist()],
        {"x": X.numpy(), "y": Y, "name": Y},
        {"train": (list(X), list(Y))},
    ],
    ids=lambda source: type(source).__name__,
)
def test_each_form_gives_the_same_samples(source):
    federation = build(source, **WHOLE)
    assert (federation.x.tolist(), federation.y.tolist()) == (X.tolist(), Y.tolist())


def test_samples_with_named_parts_images_and_splits():
    def items(*levels):
        return Items(*({"scan": Image.new("L", (3, 2), k), "y": f"{k}.npz", "who": "007"} for k in levels))

    federation = build({"test": items(2), "train": items(1, 2)}, input="scan", client="who")
    assert (federation.x.shape, federation.names.tolist()) == ((3, 1, 2, 3), ["007"])
    assert (marks(federation, "test"), labels(federation, "train")) == ([2], ["1.npz", "2.npz"])


def test_a_data_frame_is_a_table():
    federation = build(pa.table({"age": [1, 3], "city": ["a", "b"], "label": [0, 1]}), **WHOLE)
    assert federation.x.tolist() == [[-1, 1, 0], [1, 0, 1]]


def test_overrides_keep_the_objects_of_an_experiment():
    members = [{"source": TensorDataset(X, Y), "id": "a"}, {"source": (X[:10], Y[:10]), "id": "b"}]
    for source, rows in (((X, Y), 40), ({"name": "join", "members": members}, 50)):
        experiment = read_experiment(rayfl.Experiment(data={"source": source}), {"data.seed": 1})
        assert len(build_federation(experiment.data).y) == rows


def test_settings_travel_without_the_samples():
    experiment = read_experiment({"data": {"source": Items((lambda: "cannot be pickled", 0))}})
    assert pickle.loads(pickle.dumps(experiment)).to_dict() == experiment.to_dict()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (X, r"<Tensor from Python> must give \(x, y\)"),
        (Dataset(), "has no __len__"),
        (Items(), "holds no samples"),
        (TensorDataset(X, Y, Y), r"row 0 must be \(x, y\), or a dict"),
        (Items({"x": 1, "y": 0}, {"x": 1}), "row 1 has no 'y' for data.label"),
        (Items((X[0], 0), (X[:2], 1)), r"row 1 has the shape \(2, 2\) in 'x', but another"),
        (([1, 2], ["a", np.nan]), "row 1 has no label"),
    ],
    ids=lambda value: "",
)
def test_bad_objects_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        build(source)


def test_a_run_resumes_only_with_the_same_samples(tmp_path):
    def run(experiment, out, **overrides):
        return rayfl.run(experiment, tmp_path / out, overrides=overrides, quiet=True)

    experiment = SMALL | {"data": {"source": TensorDataset(X, Y), "partition": {"clients": 2}}}
    assert run(experiment, "a").config["data"]["source"] == {"name": "<TensorDataset from Python>"}
    config = tmp_path / "a/config.yaml"
    with pytest.raises(InputError, match=r"<TensorDataset from Python>: an object.*Pass it again"):
        run(config, "a")
    with pytest.raises(InputError, match="data: its contents have changed"):
        run(config, "a", **{"data.source": TensorDataset(X + 1, Y)})
    resumed = run(config, "a", rounds=2, **{"data.source": TensorDataset(X, Y)})
    assert resumed.fingerprint == run(experiment, "b", rounds=2).fingerprint


def test_a_sweep_takes_samples_and_resumes(tmp_path):
    experiment = SMALL | {"data": {"source": {"x": X, "y": Y}, "partition": {"clients": 2}}}
    sweep = {"experiment": experiment, "space": {"train.lr": {"grid": [0.1, 0.2]}}}

    def written():
        rayfl.sweep(sweep, tmp_path, quiet=True)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("trials/*/summary.json")}

    first = written()
    assert len(first) == 2
    assert written() == first  # no trial ran again
    assert "<data from Python>" in (tmp_path / "best/fedavg.yaml").read_text()

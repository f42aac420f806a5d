import sys
from zipfile import ZipFile

import pytest

from rayfl.config.reading import read_experiment
from tests.data.support import build, encoded, labels, marks, refused, whole, write

datasets = pytest.importorskip("datasets")


def scans(levels, y):
    features = {
        "image": datasets.Image(),
        "site": datasets.ClassLabel(names=["007", "7"]),
        "label": datasets.ClassLabel(names=["well", "ill"]),
    }
    columns = {"image": [{"bytes": encoded(level), "path": None} for level in levels], "site": y, "label": y}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_a_saved_folder_keeps_its_splits_and_names(tmp_path):
    splits = {"test": scans([3], [0]), "train": scans([1, 2], [1, 0]), "extra": scans([4], [0])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    for source in (tmp_path, f"hf:{tmp_path}"):
        federation = build(source, client="site")
        assert (federation.names.tolist(), federation.classes) == (["007", "7"], ("well", "ill"))
        assert (marks(federation, "train"), labels(federation, "train")) == ([2, 1], ["well", "ill"])
        assert marks(federation, "test") == [3]
        assert "left out, as neither train, val nor test: 'extra'" in federation.notices()[0]
    refused("which has no subsets", {"name": f"hf:{tmp_path}", "subset": "a"})


@pytest.mark.parametrize("name", ["visits", "someone/visits.v2"])
def test_a_name_goes_to_the_loader_as_it_is(monkeypatch, name):
    table = {"age": [9, 1, 3, None], "city": list("zaab"), "label": [0, 0, 1, 1]}
    content, asked = datasets.DatasetDict(all=datasets.Dataset.from_dict(table).select([1, 2, 3])), []
    monkeypatch.setattr(datasets, "load_dataset", lambda *given: asked.append(given) or content)
    federation = whole({"name": f"hf:{name}", "subset": "small"})
    assert asked == [(name, "small")]
    assert (marks(federation, "train"), federation.x.shape) == ([1, 3, 2], (3, 3))


def test_a_test_split_without_labels_is_left_out(tmp_path):
    train = scans(range(20), [0, 1] * 10)
    test = scans([99, 99], [0, 1]).map(lambda _: {"label": -1}, features=train.features)
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path)
    federation = build(tmp_path, client="site")
    assert (len(federation.x), len(marks(federation, "test")), len(federation.central)) == (20, 4, 0)
    assert "is left out, since its labels are all" in federation.notices()[0]


def test_images_in_a_zip_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "pets").mkdir()
    with ZipFile(tmp_path / "pets/train.zip", "w") as archive:
        archive.writestr("metadata.csv", "file_name,label\n0.png,cat\n1.png,cat\n2.png,dog\n")
        for level in range(3):
            archive.writestr(f"{level}.png", encoded(level))
    federation = whole(f"hf:{tmp_path}/pets")
    assert (marks(federation, "train"), labels(federation, "train")) == ([0, 1, 2], ["cat", "cat", "dog"])


def test_a_local_folder_is_relative_to_the_experiment(tmp_path):
    file = write(tmp_path / "experiment.yaml", "data: {source: 'hf:./own'}")
    assert read_experiment(file).data.source.name == f"hf:{tmp_path}/own"


def test_failures_say_what_is_missing(monkeypatch):
    def unreachable(name, subset):
        raise ConnectionError("no hub")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    refused("hf:visits cannot be read as a Hugging Face dataset: no hub", "hf:visits")
    monkeypatch.setitem(sys.modules, "datasets", None)
    refused(r"pip install 'rayfl\[hf\]'", "hf:visits")

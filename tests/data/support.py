"""Small sources, and quick ways to build and read federations."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rayfl.config.reading import read_experiment
from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.core.randomness import generator
from rayfl.data.building import build_federation

# One client trains on every row, in the source's order.
WHOLE = {"partition": {"clients": 1}, "split": {"val": 0, "test": 0}}


def build(source, targets=False, **data):
    experiment = read_experiment({"data": {"source": source, **data}})
    assert read_experiment(experiment.to_dict()) == experiment
    return build_federation(experiment.data, targets)


def build_object(source, **data):
    """Samples from Python are not stored, so these settings cannot be read again."""
    return build_federation(read_experiment({"data": {"source": source, **data}}).data)


def whole(source, **data):
    return build(source, **WHOLE | data)


def refused(message, source, **data):
    with pytest.raises(InputError, match=message):
        build(source, **data)


def npz(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return path


def numbered(path, y, start=0, **arrays):
    """An NPZ file whose one feature is the row's number."""
    return npz(path, x=start + np.arange(len(y)), y=y, **arrays)


def parquet(path, metadata=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path)
    return path


def encoded(colour, size=(4, 4), mode=None, form="PNG", **options):
    """The bytes of an image of one colour; `size` is height, width."""
    image = Image.new(mode or ("L" if isinstance(colour, int) else "RGB"), size[::-1], colour)
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def visits(count=90, seed=0, **changed):
    """The columns of a table that has nothing suspect in it. None removes a column."""
    random = generator(seed)
    columns = {
        "site": ["a", "b", "c"] * (count // 3),
        "age": random.integers(20, 90, count).tolist(),
        "dose": random.normal(120, 15, count).round(2).tolist(),
        "smoker": random.choice(["never", "daily"], count).tolist(),
        "label": random.choice(["no", "yes"], count).tolist(),
    }
    return {name: values for name, values in (columns | changed).items() if values is not None}


def cells(columns):
    """The header and the rows."""
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def text(table, **dialect):
    csv.writer(file := io.StringIO(), lineterminator="\n", **dialect).writerows(table)
    return file.getvalue()


def csv_file(path, columns):
    return write(path, text(cells(columns)))


def of_site(columns, site):
    """That site's rows, without the column `site`."""
    kept = [row for row, own in enumerate(columns["site"]) if own == site]
    return {name: [values[row] for row in kept] for name, values in columns.items() if name != "site"}


def contents(federation):
    """All that a table decides, except the names of its columns."""
    categories = [feature["category"] for feature in federation.encoding["features"]]
    return federation.digest(), federation.names.tolist(), federation.classes, categories


def cautions(federation):
    return "\n".join(notice for notice in federation.notices() if isinstance(notice, Caution))


def rows(federation, split, client=None):
    return federation.splits[split].numbers if client is None else federation.splits[split].of(client)


def unscaled(federation):
    """A table's features, with the scaling undone."""
    mean, std = np.array([[one["mean"], one["std"]] for one in federation.encoding["features"]]).T
    return (federation.x * std + mean).round(3)


def marks(federation, split, client=None):
    """The first value of each sample, by which a test knows it."""
    x = unscaled(federation) if federation.encoding else federation.x
    return x.reshape(len(x), -1)[rows(federation, split, client), 0].tolist()


def labels(federation, split, client=None):
    return [federation.classes[label] for label in federation.y[rows(federation, split, client)]]


def counts(federation, split):
    """Clients by classes."""
    return np.array(
        [
            np.bincount(federation.y[rows(federation, split, client)], minlength=len(federation.classes))
            for client in range(federation.clients)
        ]
    )

import numpy as np
import pytest

from tests.data.support import build, encoded, labels, marks, refused, whole, write

HEADER = "Path,Sex,Age,Frontal/Lateral,AP/PA,Edema,Pleural Effusion"
# Patient, then the cells after the path.
VISITS = [
    (3, "Female,68,Frontal,AP,,1.0"),
    (3, "Female,68,Lateral,,,1.0"),
    (4, "Male,50,Frontal,PA,1.0,"),
    (5, "Male,50,Frontal,AP,0.0,-1.0"),
    (6, "Unknown,50,Frontal,LL,1.0,0.0"),
    (10, "Male,50,Frontal,AP,-1.0,0.0"),
    (10, "Male,51,Frontal,PA,1.0,1.0"),
    (12, "Female,50,Frontal,AP,,1.0"),
]


@pytest.fixture
def celeba(tmp_path):
    """An image's grey level is 2 · blond + male."""
    home, annotations, splits = tmp_path / "celeba", "120\r\nBald Blond_Hair Male \r\n", ""
    for number in range(120):
        name, (blond, male) = f"{number + 1:06}.jpg", divmod(number % 4, 2)
        write(home / "img_align_celeba" / name, encoded((number % 4,) * 3, (5, 4)))
        annotations += f"{name} -1 {2 * blond - 1:2} {2 * male - 1:2}\r\n"
        splits = f"{name} {number // 40}\n{splits}"
    write(home / "list_attr_celeba.txt", annotations)
    write(home / "list_eval_partition.txt", splits)
    return {"name": "celeba", "root": tmp_path}


@pytest.fixture
def chexpert(tmp_path):
    """An image's grey level is its row."""
    lines = [HEADER]
    for row, (patient, cells) in enumerate(VISITS):
        path = f"CheXpert-v1.0-small/train/patient{patient:05}/study{row}/view1_frontal.jpg"
        write(tmp_path / path, encoded(row, (4 + row, 4)))
        lines.append(f"{path},{cells}")
    write(tmp_path / "CheXpert-v1.0-small/train.csv", "\n".join(lines))
    return {"name": "chexpert", "root": tmp_path}


def test_celeba_gives_clients_opposite_correlations(celeba):
    federation = build(celeba, partition={"name": "spurious", "clients": 2})
    assert (federation.classes, federation.x.shape) == (("not Blond_Hair", "Blond_Hair"), (120, 3, 64, 64))
    assert (federation.x[:, 0, 0, 0] // 2 == federation.y).all()
    for split in ("train", "val", "test"):
        held = [np.bincount(marks(federation, split, client)).tolist() for client in (0, 1)]
        assert held == [[9, 1, 1, 9], [1, 9, 9, 1]]


def test_celeba_takes_another_label_and_size(celeba):
    federation = whole(celeba | {"label": "Male", "attribute": "Bald"}, resize=3)
    assert (federation.x.shape[2:], (federation.x[:, 0, 0, 0] % 2 == federation.y).all()) == ((3, 3), True)
    refused("Did you mean 'Blond_Hair'", celeba | {"label": "Blonde_Hair"})
    refused("both 'Male'", celeba | {"label": "Male"})
    refused("Write {name: celeba, label: ...}", celeba, label="Male")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("list_attr_celeba.txt", b"120\r", b"121\r", "should have 121 lines"),
        ("list_attr_celeba.txt", b"120\r\n", b"", "cannot be read as a count"),
        ("list_attr_celeba.txt", b"000002.jpg -1 -1", b"000002.jpg -1 0", "row 1 has '0'"),
        ("list_eval_partition.txt", b"000007.jpg 0", b"", "no line for 000007.jpg"),
        ("list_eval_partition.txt", b"000007.jpg 0", b"000007.jpg 3", "has '3'"),
        ("img_align_celeba/000003.jpg", b"PNG", b"", "cannot be read as an image"),
    ],
)
def test_damage_to_celeba_is_named(celeba, file, old, new, message):
    path = celeba["root"] / "celeba" / file
    write(path, path.read_bytes().replace(old, new))
    refused(f"{file}.*{message}", celeba)


def test_chexpert_keeps_certain_frontal_views_and_splits_by_patient(chexpert):
    federation = whole(chexpert)
    assert [marks(federation, split) for split in ("train", "val", "test")] == [[0, 2], [7], [5, 6]]
    assert labels(federation, "train") == ["Pleural Effusion", "not Pleural Effusion"]
    assert federation.x.shape[1:] == (1, 64, 64)


def test_blank_lines_are_no_rows(chexpert):
    path, digest = chexpert["root"] / "CheXpert-v1.0-small/train.csv", whole(chexpert).digest()
    write(path, "\ufeff" + path.read_text().replace("\n", "\r\n  \r\n,,,\r\n"))
    assert whole(chexpert).digest() == digest
    write(path, HEADER)
    refused("holds no samples", chexpert)
    write(path, "")
    refused("must start with", chexpert)


def test_chexpert_takes_other_columns(chexpert):
    federation = whole(chexpert | {"label": "AP/PA", "attribute": "Edema"})
    assert (marks(federation, "train"), labels(federation, "train")) == ([0, 2, 3], ["AP", "PA", "AP"])
    refused("has no binary 'Age'", chexpert | {"attribute": "Age"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",", ";", "must start with the comma-separated names"),
        ("Unknown", "?", r"column 'Sex': row 4 has '\?'"),
        ("Lateral,,,1.0", "Lateral", "row 1 has 4 cells, not 7"),
        ("patient00004", "nobody", "the Path of row 2"),
        ("study2", "study22", r"study22.* cannot be read: No such file"),
    ],
)
def test_damage_to_chexpert_is_named(chexpert, old, new, message):
    path = chexpert["root"] / "CheXpert-v1.0-small/train.csv"
    write(path, path.read_text().replace(old, new))
    refused(message, chexpert, partition={"clients": 1})

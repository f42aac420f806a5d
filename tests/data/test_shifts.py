import numpy as np
import pytest

from rayfl.config.reading import read_experiment
from rayfl.core.randomness import generator
from rayfl.data.corruptions import CORRUPTIONS, corrupt
from rayfl.data.dataset import SPLITS
from rayfl.data.images import resize
from rayfl.data.shifts import Corruptions
from tests.data.support import build, npz, numbered, refused, rows


def images(samples, channels, height, width):
    coarse = generator(0).integers(256, size=(samples, channels, 6, 6), dtype=np.uint8)
    return resize(coarse, (height, width))


@pytest.fixture
def file(tmp_path):
    return npz(tmp_path / "a.npz", x=images(400, 1, 8, 8), y=np.arange(400) % 4)


@pytest.mark.parametrize("kind", CORRUPTIONS)
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 20), (1, 8, 8), (4, 32, 16)], ids=str)
def test_each_severity_does_more_harm_than_the_last(kind, shape):
    x = images(24, *shape)
    results = [corrupt(x, kind, severity, generator(0)) for severity in range(1, 6)]
    assert all((result.shape, result.dtype) == (x.shape, np.uint8) for result in results)
    assert (np.diff([0] + [abs(result - x.astype(float)).mean() for result in results]) > 0).all()
    assert (results[2] == corrupt(x, kind, 3, generator(0))).all()
    assert (x == images(24, *shape)).all()


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_one_image_of_one_pixel_can_be_corrupted(kind):
    assert corrupt(images(1, 3, 1, 1), kind, 5, generator(0)).shape == (1, 3, 1, 1)


def test_no_corruption_comes_twice_before_all_have_come():
    assert len({Corruptions().of(client) for client in range(90)}) == 90 == 5 * len(CORRUPTIONS)
    few = Corruptions(types=["fog", "snow"], severities=[2, 4])
    assert [few.of(client) for client in range(5)] == [
        ("fog", 2),
        ("snow", 4),
        ("fog", 4),
        ("snow", 2),
        ("fog", 2),
    ]


def test_a_client_has_one_corruption_in_all_of_its_splits(file):
    shift = {"name": "corruptions", "types": ["brightness", "pixelate"], "severities": 3}
    plain, shifted = build(file), build(file, shift=shift)
    for split in SPLITS:
        for client, kind in enumerate(shift["types"]):
            held = rows(plain, split, client)
            assert (shifted.x[held] == corrupt(plain.x[held], kind, 3, generator(0))).all()
    assert (plain.y == shifted.y).all()


def test_clients_take_the_styles_in_turn(file):
    plain, shifted = build(file), build(file, shift={"name": "domains", "styles": ["inverted", "mirrored"]})
    for split in SPLITS:
        first, second = rows(plain, split, 2), rows(plain, split, 3)
        assert (shifted.x[first] == 255 - plain.x[first]).all()
        assert (shifted.x[second] == plain.x[second][..., ::-1]).all()


def test_every_style_differs(file):
    styles = ["plain", "inverted", "upside_down", "noisy", "blurred", "mirrored", "faded", "striped"]
    assert len({build(file, shift={"name": "domains", "styles": style}).digest() for style in styles}) == 8


def test_shifts_apply_in_order(file):
    invert, fade = ({"name": "domains", "styles": style} for style in ("inverted", "faded"))
    brighten = {"name": "corruptions", "types": "brightness", "severities": 5}
    assert build(file, shift=[brighten, invert]).x.max() <= 128
    assert build(file, shift=[invert, brighten]).x.min() >= 127
    assert build(file, shift=[fade]).digest() == build(file, shift=fade).digest()


def test_overrides_reach_the_options_of_a_shift():
    plain = read_experiment({})
    flipped = read_experiment(plain, {"data.shift.name": "label_flip", "data.shift.ratio": 0.5})
    assert [(shift.name, shift.ratio) for shift in flipped.data.shift] == [("label_flip", 0.5)]
    assert read_experiment(flipped, {"data.shift": None}) == plain


def test_the_tint_follows_the_label_as_often_as_the_client_says(file):
    data = {"partition": {"clients": 3}, "split": {"val": 0, "test": 0.5}}
    plain, shifted = build(file, **data), build(file, shift="spurious", **data)
    assert shifted.classes == ("0+1", "2+3")
    assert (shifted.y == (plain.y >= 2)).all()
    red = shifted.x[:, 0].mean(axis=(1, 2)) > shifted.x[:, 2].mean(axis=(1, 2))
    for split in ("train", "test"):
        for client, share in enumerate([0.9, 0.1, 0.9]):
            held = rows(shifted, split, client)
            assert abs((red[held] == shifted.y[held]).sum() - share * len(held)) < 2
    named = build(file, shift={"name": "spurious", "positive": 1}, **data)
    assert (named.classes, named.y.tolist()) == (("0+2+3", "1"), (plain.y == 1).tolist())


@pytest.mark.parametrize(("ratio", "flipped"), [(0, 0), (0.01, 2), (0.3, 3), (0.5, 5), (1, 10)])
def test_a_client_flips_the_same_classes_in_all_of_its_splits(tmp_path, ratio, flipped):
    file = numbered(tmp_path / "a.npz", np.arange(1000) % 10)
    federation = build(file, partition={"clients": 4}, shift={"name": "label_flip", "ratio": ratio})
    maps = set()
    for client in range(4):
        held = np.concatenate([rows(federation, split, client) for split in SPLITS])
        pairs = frozenset(zip(federation.x[held, 0] % 10, federation.y[held], strict=True))
        assert len(pairs) == len({new for _, new in pairs}) == 10
        assert sum(old != new for old, new in pairs) == flipped
        maps.add(pairs)
    assert (len(maps) > 1) == (ratio > 0)


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        ({"name": "corruptions", "types": ["gausian_noise"]}, "Did you mean 'gaussian_noise'"),
        ({"name": "corruptions", "severities": 6}, "less than or equal to 5"),
        ({"name": "corruptions", "types": []}, "at least 1"),
        ({"name": "spurious", "positive": [0, 1, 2, 3]}, "names every class"),
        ({"name": "spurious", "correlations": 90}, "less than or equal to 1"),
        (["spurious", "label_flip"], "label_flip needs 3 classes"),
    ],
)
def test_bad_shifts_are_refused(file, shift, message):
    refused(message, file, shift=shift)

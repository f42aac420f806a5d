import io

import numpy as np
import pytest
from PIL import Image

from rayfl.core.errors import InputError
from rayfl.core.randomness import generator
from rayfl.data.images import decode as decode_all
from rayfl.data.images import pictures, resize
from tests.data.support import build, encoded, npz, parquet, whole, write


def decode(x, size):
    return decode_all(x, size, np.ones(len(x), bool))[0]


@pytest.mark.parametrize("size", [(7, 9), (3, 4), (20, 5)])
def test_resizing_a_stack_is_pillows_resizing_of_each_image(size):
    x = generator(0).integers(256, size=(3, 7, 9, 3), dtype=np.uint8)
    expected = [Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR) for image in x]
    assert (resize(x.transpose(0, 3, 1, 2), size).transpose(0, 2, 3, 1) == np.stack(expected)).all()


@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_resize_takes_one_side_or_height_and_width(tmp_path, kind):
    file = npz(tmp_path / "a.npz", x=np.full((2, 1, 5, 5), 9, kind), y=[0, 1])
    assert whole(file, resize=8).x.tolist() == np.full((2, 1, 8, 8), 9).tolist()
    assert whole(file, resize=[2, 6]).x.shape == (2, 1, 2, 6)


@pytest.mark.parametrize(
    ("content", "pixel"),
    [
        (encoded(7), [7]),
        (encoded(1, mode="1"), [255]),
        (encoded(0x8000, mode="I;16"), [128]),
        (encoded((1, 2, 3)), [1, 2, 3]),
        (encoded((1, 2, 3), mode="P"), [1, 2, 3]),
        (encoded((0, 0, 0, 0), mode="RGBA"), [255, 255, 255]),
        (encoded((9, 255), mode="LA"), [9]),
        (encoded((255, 0, 0, 0), mode="CMYK", form="TIFF"), [0, 255, 255]),
    ],
    ids=["grey", "bits", "deep", "rgb", "palette", "transparent", "opaque", "cmyk"],
)
def test_colour_modes(content, pixel):
    assert decode(pictures([content]), None)[0, :, 0, 0].tolist() == pixel


def test_grey_among_colour_is_repeated_and_sizes_become_the_commonest():
    mixed = pictures([encoded((1, 2, 3), (6, 5)), encoded(7), encoded(8)])
    assert decode(mixed, (2, 3))[:, :, 1, 2].tolist() == [[1, 2, 3], [7, 7, 7], [8, 8, 8]]
    x, notices = decode_all(mixed, None, np.ones(3, bool))
    assert x.shape == (3, 3, 4, 4)
    assert notices[0].startswith("1 of 3 images are stretched to 4x4")
    assert notices[1] == "2 of 3 images are grey, and repeated to 3 channels."


def test_training_images_alone_decide_the_size_and_the_colours():
    mixed = pictures([encoded(7), encoded((9, 9, 9)), *[encoded((255, 0, 0), (6, 5))] * 3])
    x, notices = decode_all(mixed, None, np.arange(5) < 2)
    assert (x.shape, x[:, 0, 0, 0].tolist()) == ((5, 1, 4, 4), [7, 9, 76, 76, 76])
    assert notices[1] == "4 of 5 images are turned grey."
    assert decode(mixed, None).shape == (5, 3, 6, 5)


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(7, (2, 5), form="JPEG", exif=exif)
    assert decode(pictures([turned]), None).shape == (1, 1, 5, 2)
    assert decode(pictures([turned, turned, encoded(7)]), None).shape == (3, 1, 5, 2)


def test_unreadable_images_are_named(tmp_path):
    Image.fromarray(generator(0).integers(256, size=(40, 40), dtype=np.uint8)).save(
        noise := io.BytesIO(), "PNG"
    )
    for content in (b"", b"text", noise.getvalue()[:500], encoded(1, mode="F", form="TIFF")):
        with pytest.raises(InputError, match=r"bad\.png cannot be read as an image"):
            decode(pictures([write(tmp_path / "bad.png", content)]), None)
    with pytest.raises(InputError, match=r"gone\.png cannot be read: No such file"):
        decode(pictures([tmp_path / "gone.png"]), None)


def test_only_held_images_are_decoded_and_only_once(tmp_path, monkeypatch):
    file = parquet(tmp_path / "a.parquet", img=[encoded(k) for k in range(50)], label=np.arange(50) % 2)
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file.getvalue()) or open_image(file))
    data = {"partition": {"clients": 2, "samples": 5}}
    digest = build(file, **data).digest()
    assert len(set(opened)) == 10
    opened.clear()
    assert build(file, shift="domains", **data).digest() != digest == build(file, **data).digest()
    assert not opened


def test_a_changed_file_or_size_is_decoded_again(tmp_path):
    file = tmp_path / "a.png"
    assert decode(pictures([write(file, encoded(1))]), (2, 2)).tolist() == [[[[1, 1], [1, 1]]]]
    assert decode(pictures([file]), (1, 1)).tolist() == [[[[1]]]]
    assert decode(pictures([write(file, encoded(2, (9, 9)))]), (1, 1)).tolist() == [[[[2]]]]

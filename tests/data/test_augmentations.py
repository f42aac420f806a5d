import numpy as np
import pytest
import torch

from rayfl.core.randomness import generator
from rayfl.data.augmentations import AUGMENTATIONS, Crop, Flip, Rotate
from tests.data.support import npz, whole
from tests.support import assert_close, assert_same_bits

IMAGE = torch.arange(1.0, 7).view(1, 1, 2, 3)


def test_flip_mirrors_the_images_with_low_draws():
    flipped = Flip().apply(IMAGE.expand(2, 1, 2, 3), torch.tensor([[0.2], [0.7]]))
    assert flipped[:, 0, 0].tolist() == [[3, 2, 1], [1, 2, 3]]


@pytest.mark.parametrize(
    ("draws", "expected"),
    [
        ([0, 0], [[0, 0, 0], [0, 1, 2]]),
        ([0.5, 0.5], [[1, 2, 3], [4, 5, 6]]),
        ([0.5, 1 - 1e-9], [[2, 3, 0], [5, 6, 0]]),
    ],
)
def test_crop_moves_the_image_over_black(draws, expected):
    assert Crop(padding=1).apply(IMAGE, torch.tensor([draws]))[0, 0].tolist() == expected


def test_rotation_does_not_stretch_an_oblong_image():
    x = torch.rand(1, 2, 4, 8, generator=torch.Generator().manual_seed(0))
    assert_close(Rotate().apply(x, torch.tensor([[0.5]])), x)
    turned = Rotate(degrees=180).apply(x, torch.tensor([[0.75]]))
    assert_close(turned[..., 2:6], x[..., 2:6].rot90(1, (2, 3)))


@pytest.mark.parametrize("augment", [*AUGMENTATIONS.entries, list(AUGMENTATIONS.entries)], ids=str)
def test_a_sample_is_changed_alike_in_any_batch(tmp_path, augment):
    x = generator(0).integers(256, size=(6, 3, 8, 10), dtype=np.uint8)
    federation, rows = whole(npz(tmp_path / "a.npz", x=x, y=np.arange(6) % 2), augment=augment), np.arange(6)
    uniform = generator(1).random((6, federation.draws), np.float32)
    together, _ = federation.samples(rows, uniform)
    assert not torch.equal(together, federation.samples(rows)[0])
    assert_same_bits(together, torch.cat([federation.samples(rows[[i]], uniform[[i]])[0] for i in rows]))
    assert (federation.x == x).all()


def test_padding_is_black_before_normalization(tmp_path):
    file = npz(tmp_path / "a.npz", x=np.full((2, 6, 6), 255, np.uint8), y=[0, 1])
    x, _ = whole(file, augment="crop").samples(np.array([0]), np.zeros((1, 2), np.float32))
    assert [x[0, 0, 0, 0].item(), x[0, 0, 5, 5].item()] == pytest.approx([-1, 1])

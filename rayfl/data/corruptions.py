"""Image corruptions in five severities, after Hendrycks and Dietterich (2019) but with rayfl's own constants.

Each takes float32 images in [0, 1] as (samples, channels, height, width), and works on grey ones too.
Lengths are given for images of 32 pixels, and scale with the shorter side.
"""

import io
from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch.nn import functional

from rayfl.data.dataset import Array
from rayfl.data.images import resize

_CHUNK_VALUES = 1 << 22


def _in_pixels(x: Array, length: float) -> float:
    # Images under 16 pixels count as 16, or mild corruptions would leave them as they are.
    return length * max(min(x.shape[2:]), 16) / 32


def _one_channel_shape(x: Array) -> tuple[int, ...]:
    return (len(x), 1, *x.shape[2:])


def _filtered(x: Array, kernel: Array) -> Array:
    """Convolved with a square kernel of odd side; the edge pixels are repeated as padding."""
    reach = len(kernel) // 2
    height, width = x.shape[2:]
    padded = np.pad(x, ((0, 0), (0, 0), (reach, reach), (reach, reach)), mode="edge")
    result = np.zeros_like(x)
    for top, left in np.argwhere(kernel > kernel.max() / 200):
        result += np.float32(kernel[top, left]) * padded[:, :, top : top + height, left : left + width]
    return result / np.float32(kernel[kernel > kernel.max() / 200].sum())


def _distances(reach: float) -> Array:
    steps = np.arange(-np.ceil(reach), np.ceil(reach) + 1)
    return np.hypot(steps[:, None], steps)


def _moved(x: Array, down: Array, right: Array) -> Array:
    """Each pixel read from `down` and `right` pixels away; both broadcast to (samples, height, width)."""
    height, width = x.shape[2:]
    grid = np.empty((len(x), height, width, 2), np.float32)
    grid[..., 0] = (2 * (np.arange(width) + right) + 1) / width - 1
    grid[..., 1] = (2 * (np.arange(height)[:, None] + down) + 1) / height - 1
    return functional.grid_sample(
        torch.from_numpy(x), torch.from_numpy(grid), padding_mode="border", align_corners=False
    ).numpy()


def _smooth_noise(x: Array, cells: int, random: Generator) -> Array:
    """Smooth noise in [0, 1], one channel for each image."""
    return resize(random.random((len(x), 1, cells, cells), np.float32), x.shape[2:])


def _gaussian_noise(x: Array, sigma: float, random: Generator) -> Array:
    return x + sigma * random.standard_normal(x.shape, np.float32)


def _shot_noise(x: Array, photons: float, random: Generator) -> Array:
    return random.poisson(x * photons) / photons


def _impulse_noise(x: Array, share: float, random: Generator) -> Array:
    draws = random.random(x.shape, np.float32)
    return np.where(draws < share, draws < share / 2, x)


def _speckle_noise(x: Array, sigma: float, random: Generator) -> Array:
    return x * (1 + sigma * random.standard_normal(_one_channel_shape(x), np.float32))


def _gaussian_blur(x: Array, sigma: float, random: Generator) -> Array:
    sigma = _in_pixels(x, sigma)
    return _filtered(x, np.exp(-0.5 * (_distances(3 * sigma) / sigma) ** 2))


def _defocus_blur(x: Array, radius: float, random: Generator) -> Array:
    radius = _in_pixels(x, radius)
    return _filtered(x, (radius + 0.5 - _distances(radius)).clip(0, 1))


def _glass_blur(x: Array, reach: float, random: Generator) -> Array:
    down, right = _in_pixels(x, reach) * random.uniform(-1, 1, (2, len(x), *x.shape[2:]))
    return _moved(x, down, right)


def _motion_blur(x: Array, length: float, random: Generator) -> Array:
    angle = random.uniform(0, np.pi, (len(x), 1, 1))
    steps = np.linspace(-0.5, 0.5, 9) * _in_pixels(x, length)
    return np.mean([_moved(x, step * np.sin(angle), step * np.cos(angle)) for step in steps], axis=0)


def _zoom_blur(x: Array, zoom: float, random: Generator) -> Array:
    down, right = ((side - 1) / 2 - np.arange(side) for side in x.shape[2:])
    return np.mean(
        [_moved(x, step * down[:, None], step * right) for step in np.linspace(0, zoom, 8)], axis=0
    )


def _snow(x: Array, share: float, random: Generator) -> Array:
    flakes = (random.random(_one_channel_shape(x), np.float32) < share).astype(np.float32)
    streaks = (2.2 * _filtered(flakes, np.eye(3))).clip(0, 1)
    return 1 - (1 - x) * (1 - streaks) * (1 - 3 * share)


def _fog(x: Array, density: float, random: Generator) -> Array:
    fog = 0.25 + 0.45 * _smooth_noise(x, 3, random) + 0.3 * _smooth_noise(x, 7, random)
    return x + density * (fog - x)


def _brightness(x: Array, lift: float, random: Generator) -> Array:
    return x + lift


def _contrast(x: Array, factor: float, random: Generator) -> Array:
    mean = x.mean(axis=(2, 3), keepdims=True)
    return mean + factor * (x - mean)


def _elastic(x: Array, reach: float, random: Generator) -> Array:
    down, right = (_in_pixels(x, reach) * (2 * _smooth_noise(x, 6, random)[:, 0] - 1) for _ in range(2))
    return _moved(x, down, right)


def _pixelate(x: Array, share: float, random: Generator) -> Array:
    for _ in range(2):  # along each axis in turn
        side = x.shape[3]
        block = np.arange(side) * max(1, int(side * share)) // side
        _, starts, lengths = np.unique(block, return_index=True, return_counts=True)
        x = (np.add.reduceat(x, starts, axis=3) / lengths)[..., block].swapaxes(2, 3)
    return x


def _jpeg(x: Array, quality: float, random: Generator) -> Array:
    pixels = (x * 255).round().astype(np.uint8)
    images = pixels.transpose(0, 2, 3, 1) if x.shape[1] == 3 else pixels.reshape(-1, *x.shape[2:])
    for image in images:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=int(quality))
        image[...] = np.asarray(Image.open(file))
    return pixels / 255


def _posterize(x: Array, levels: float, random: Generator) -> Array:
    return (x * (levels - 1)).round() / (levels - 1)


def _occlusion(x: Array, share: float, random: Generator) -> Array:
    def band(side: int) -> Array:
        length = max(1, round(side * share))
        offsets = np.arange(side) - random.integers(side - length + 1, size=(len(x), 1))
        return (offsets >= 0) & (offsets < length)

    return np.where(band(x.shape[2])[:, None, :, None] & band(x.shape[3])[:, None, None, :], 0.5, x)


# Each corruption's function, and its amounts for severities 1 to 5. Clients take them in this order, which
# alternates noise, blur and the rest, so that even a few clients differ widely.
CORRUPTIONS: dict[str, tuple[Callable[[Array, float, Generator], Array], tuple[float, ...]]] = {
    "gaussian_noise": (_gaussian_noise, (0.04, 0.07, 0.1, 0.14, 0.2)),
    "defocus_blur": (_defocus_blur, (1.2, 1.6, 2.0, 2.6, 3.2)),
    "fog": (_fog, (0.25, 0.4, 0.5, 0.62, 0.75)),
    "pixelate": (_pixelate, (0.75, 0.625, 0.5, 0.375, 0.25)),
    "contrast": (_contrast, (0.7, 0.5, 0.35, 0.25, 0.15)),
    "impulse_noise": (_impulse_noise, (0.01, 0.03, 0.05, 0.09, 0.15)),
    "motion_blur": (_motion_blur, (2, 3.5, 5, 7, 9)),
    "snow": (_snow, (0.01, 0.025, 0.045, 0.07, 0.1)),
    "elastic": (_elastic, (1.2, 2, 2.8, 3.6, 4.6)),
    "brightness": (_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "shot_noise": (_shot_noise, (200, 80, 40, 20, 10)),
    "zoom_blur": (_zoom_blur, (0.08, 0.15, 0.22, 0.3, 0.4)),
    "jpeg": (_jpeg, (40, 25, 15, 10, 5)),
    "occlusion": (_occlusion, (0.15, 0.25, 0.375, 0.5, 0.625)),
    "glass_blur": (_glass_blur, (0.7, 1.1, 1.6, 2.2, 3)),
    "speckle_noise": (_speckle_noise, (0.1, 0.17, 0.25, 0.35, 0.5)),
    "posterize": (_posterize, (8, 6, 4, 3, 2)),
    "gaussian_blur": (_gaussian_blur, (0.65, 0.85, 1.1, 1.5, 2)),
}


def corrupt(x: Array, kind: str, severity: int, random: Generator) -> Array:
    """Corrupts 8-bit images, a few at a time so that their float copies stay small."""
    change, amounts = CORRUPTIONS[kind]
    result = np.empty_like(x)
    step = max(1, _CHUNK_VALUES // x[0].size)
    for start in range(0, len(x), step):
        changed = change(x[start : start + step] / np.float32(255), amounts[severity - 1], random)
        result[start : start + step] = (changed.clip(0, 1) * 255).round()
    return result

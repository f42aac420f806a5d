"""Sources that need no download."""

import copy
import math
from dataclasses import replace
from importlib.metadata import distribution

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from rayfl.core.randomness import generator
from rayfl.data import limits
from rayfl.data.dataset import Dataset
from rayfl.data.parts import Part
from rayfl.data.sources.source import Columns, Source
from rayfl.data.unread import Blocks, Stream, UnreadArray, block_rows


class Digits(Source):
    """The 1,797 handwritten digits of 8x8 pixels that ship with scikit-learn."""

    def load(self, columns: Columns, seed: int) -> Dataset:
        # The file that `load_digits` reads. Importing scikit-learn would take a whole second.
        file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = np.loadtxt(str(file), np.int64, delimiter=",")
        images = (table[:, :-1].reshape(-1, 8, 8) * 255 / 16).round().astype(np.uint8)
        return Dataset.of(Part(self.name, images, table[:, -1]))


class Synthetic(Source):
    """A Gaussian cloud of unit variance for each class, in any size and shape."""

    samples: PositiveInt = 10_000
    features: PositiveInt | tuple[PositiveInt, ...] = 32
    classes: int = Field(10, ge=2, le=limits.CLASSES)
    separation: PositiveFloat = 3.0  # the typical distance of a class's centre from the origin

    def load(self, columns: Columns, seed: int) -> Dataset:
        shape = (self.features,) if isinstance(self.features, int) else self.features
        features = math.prod(shape)
        limits.require_memory(
            self.classes * 4 * features + self.samples * limits.ROW_BYTES,
            f"data.source: {self.samples:,} synthetic samples of {features:,} features",
            "Lower samples or features.",
        )
        random = generator(seed, "synthetic")
        centres = random.standard_normal((self.classes, *shape), np.float32)
        centres *= self.separation / math.sqrt(features)
        y = random.permutation(self.samples) % self.classes
        step = block_rows(shape, centres.dtype)

        def blocks() -> Blocks:
            own = copy.deepcopy(random)
            for first in range(0, self.samples, step):
                labels = y[first : first + step]
                yield own.standard_normal((len(labels), *shape), np.float32) + centres[labels]

        stream = Stream(self.samples, blocks, lambda: f"{self.to_dict()} {seed} by {np.__version__}")
        x = UnreadArray(shape, centres.dtype, (stream,)).stand_in()
        return Dataset.of(Part(self.name, x, y, label_names=[str(k) for k in range(self.classes)]))


# For each quadrant: the covariance, the two classes, and the centres, which take those classes in turn.
_QUADRANTS = (
    ([[0.0025, 0], [0, 0.16]], (0, 1), [(-4, 4), (-3, 3), (-2, 2), (-1, 1)]),
    ([[0.08, 0.07], [0.07, 0.08]], (0, 1), [(4, 4), (5, 3), (6, 2), (7, 1)]),
    ([[0.09, 0.08], [0.08, 0.09]], (2, 3), [(-4, -4), (-3, -5), (-2, -6), (-1, -7)]),
    ([[0.0625, 0], [0, 0.0016]], (2, 3), [(4, -4), (5, -5), (6, -6), (7, -7)]),
)


class FedPewsClusters(Source):
    """Four classes of four interleaved clusters in the plane, as (x, y, x², y², xy) (Tastan et al., 2025).

    The centres are read from the paper's figure; the covariances are rayfl's own.
    """

    samples: int = Field(32_000, ge=64)  # for training; the test set has a quarter as many
    standardize: bool = False

    def load(self, columns: Columns, seed: int) -> Dataset:
        limits.require_memory(100 * self.samples, f"data.source: {self.samples:,} samples", "Lower samples.")
        train = self._draw(self.samples, seed, "train")
        test = self._draw(self.samples // 4, seed, "test")
        if self.standardize:
            mean, std = train.x.mean(axis=0), train.x.std(axis=0)
            train, test = (replace(part, x=(part.x - mean) / std) for part in (train, test))
        return Dataset.of(train, test=test)

    def _draw(self, samples: int, seed: int, split: str) -> Part:
        covariances, classes, centres = (np.array(column) for column in zip(*_QUADRANTS, strict=True))
        quadrant, place = np.divmod(np.arange(samples) % 16, 4)
        noise = generator(seed, "fedpews_clusters", split).standard_normal((samples, 2, 1))
        offsets = (np.linalg.cholesky(covariances)[quadrant] @ noise)[..., 0]
        x, y = (centres[quadrant, place] + offsets).T
        return Part(self.name, np.column_stack([x, y, x * x, y * y, x * y]), classes[quadrant, place % 2])

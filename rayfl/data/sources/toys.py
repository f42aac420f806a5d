"""Sources that need no download."""

import math

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from rayfl.core.randomness import generator
from rayfl.data.dataset import Dataset, Part
from rayfl.data.sources.source import Columns, Source


class Digits(Source):
    """The 1,797 handwritten digits of 8x8 pixels that ship with scikit-learn."""

    def load(self, columns: Columns, seed: int) -> Dataset:
        from sklearn.datasets import load_digits  # a slow import, which actors never need

        digits = load_digits()
        return Dataset.of(Part(self.name, (digits.images * 255 / 16).round().astype(np.uint8), digits.target))


class Synthetic(Source):
    """A Gaussian cloud of unit variance for each class, in any size and shape."""

    samples: PositiveInt = 10_000
    features: PositiveInt | tuple[PositiveInt, ...] = 32
    classes: int = Field(10, ge=2)
    separation: PositiveFloat = 3.0  # the typical distance of a class's centre from the origin

    def load(self, columns: Columns, seed: int) -> Dataset:
        shape = (self.features,) if isinstance(self.features, int) else self.features
        random = generator(seed, "synthetic")
        centres = random.standard_normal((self.classes, *shape), np.float32)
        centres *= self.separation / math.sqrt(math.prod(shape))
        y = random.permutation(self.samples) % self.classes
        x = random.standard_normal((self.samples, *shape), np.float32)
        x += centres[y]
        return Dataset.of(Part(self.name, x, y, label_names=[str(k) for k in range(self.classes)]))

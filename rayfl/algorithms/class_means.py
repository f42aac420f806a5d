"""Means by class, for the methods that keep a prototype of each."""

from torch import Tensor
from torch.nn.functional import one_hot


def class_means(rows: Tensor, y: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean row, which is zero if it has none; and a column of their counts."""
    members = one_hot(y, classes).T.to(rows.dtype)
    counts = members.sum(1, keepdim=True)
    return members @ rows / counts.clamp(min=1), counts

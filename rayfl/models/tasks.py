"""What a model is trained for: a loss and a score for each sample."""

from torch import Tensor
from torch.nn import functional


class Classification:
    """Cross-entropy, scored by accuracy."""

    def losses(self, logits: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(logits, y, reduction="none")

    def scores(self, logits: Tensor, y: Tensor) -> Tensor:
        best, predicted = logits.max(dim=1)
        # A row of NaNs has an argmax too, which must not count as a right answer.
        return (predicted == y) & ~best.isnan()

"""ROUGE-1 (Lin, 2004), as Google's `rouge-score` package computes it without stemming."""

import re
from collections import Counter


def rouge1(prediction: str, reference: str) -> float:
    """The F-measure of the words in common. A word is a run of a-z and 0-9, whatever its case."""
    ours, theirs = (Counter(re.findall("[a-z0-9]+", text.lower())) for text in (prediction, reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours and theirs else 0.0

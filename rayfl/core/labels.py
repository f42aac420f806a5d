"""What a task needs a source's labels to be."""

from enum import Enum


class LabelKind(Enum):
    CLASS = "class"
    NUMBERS = "numbers"  # one float32 number for each sample, or an array of them
    NEXT_TOKENS = "next tokens"  # such numbers, or none at all, since the inputs have them

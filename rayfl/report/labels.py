"""Users' text, as tables and figures show it."""

import re


def short(label: object, limit: int = 40) -> str:
    """The user's text, on one line that leaves room for the figure."""
    text = re.sub(r"[\s\x00-\x1f\x7f\ufffe\uffff]+", " ", str(label))
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"

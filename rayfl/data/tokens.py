"""Turns text into ids, with a vocabulary of the training text's commonest characters or words."""

import re
import unicodedata
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from rayfl.core.notices import Caution
from rayfl.core.options import Options
from rayfl.core.packing import UNKNOWN_ID, Packing, packed_ids
from rayfl.data import limits

Unit = Literal["characters", "words"]
WORD = re.compile(r"\w+(?:['’]\w+)*|[^\w\s]")  # or a mark of punctuation
_SPECIAL = ("<padding>", "<unknown>")
_BETWEEN_TEXTS = " ¶ "
_USUAL_LENGTH = 512


class Tokens(Options):
    unit: Unit | None = None  # by default characters for plain text and LEAF's plays, and else words
    vocabulary: int = Field(10_000, ge=3, le=1_000_000)  # the most ids, with padding and unknown
    length: int | None = Field(None, ge=2)  # the most tokens of a sample


class TokenizedText(NamedTuple):
    x: NDArray[Any]
    packing: Packing
    vocabulary: list[str]
    encoding: dict[str, Any]  # how to turn other text into these ids, as plain data
    notices: list[str]


def tokenize(texts: NDArray[Any], settings: Tokens, trained: NDArray[Any]) -> TokenizedText:
    """`texts` has one or two for each sample. Only the rows `trained` add to the vocabulary."""
    unit, most = settings.unit or "words", settings.length or _USUAL_LENGTH
    joined = [unicodedata.normalize("NFC", _BETWEEN_TEXTS.join(row)) for row in texts.tolist()]
    codes, whole_lengths, words = _words(joined, most) if unit == "words" else _characters(joined, most)
    lengths = whole_lengths.clip(max=most)
    limits.require_memory(
        4 * len(texts) * int(lengths.max() + 1), "The text's tokens", "Lower data.tokens.length."
    )
    is_trained = np.zeros(len(texts), bool)
    is_trained[trained] = True
    is_trained = np.repeat(is_trained, lengths)
    counts = np.bincount(codes[is_trained], minlength=int(codes.max(initial=0)) + 1)
    seen = {code: words[code] if words else chr(code) for code in np.flatnonzero(counts).tolist()}
    kept = sorted(seen, key=lambda code: (-counts[code], seen[code]))[: settings.vocabulary - len(_SPECIAL)]
    id_of_code = np.full(len(counts), UNKNOWN_ID, np.int32)
    id_of_code[kept] = len(_SPECIAL) + np.arange(len(kept))
    ids, vocabulary = id_of_code[codes], [*_SPECIAL, *(seen[code] for code in kept)]

    unknown = float((ids[~is_trained] == UNKNOWN_ID).mean()) if not is_trained.all() else 0.0
    notice = (
        f"The vocabulary has {len(kept):,} of the training text's {len(seen):,} {unit}. Of the other text's "
        f"{unit}, {unknown:.1%} are unknown."
    )
    notices = [Caution(f"{notice} See data.tokens.") if unknown > 0.5 else notice]
    if cut := np.count_nonzero(whole_lengths > most):
        notices.append(f"{cut:,} of {len(texts):,} texts are cut to {most:,} {unit}: see data.tokens.length.")
    if empty := np.count_nonzero(lengths == 0):
        notices.append(f"{empty:,} of {len(texts):,} texts are empty, and count as one unknown token.")
        ids, lengths = np.insert(ids, lengths.cumsum()[lengths == 0], UNKNOWN_ID), lengths.clip(min=1)
    encoding: dict[str, Any] = {"unit": unit, "length": most, "vocabulary": vocabulary}
    if unit == "words":
        encoding |= {"lower_case": True, "pattern": WORD.pattern}
    if texts.shape[1] > 1:
        encoding["between_texts"] = _BETWEEN_TEXTS
    return TokenizedText(*packed_ids("input_ids", ids, lengths), vocabulary, encoding, notices)


def _characters(texts: list[str], most: int) -> tuple[NDArray[Any], NDArray[Any], list[str]]:
    """The code points of each text's first characters, end to end, and each text's whole length."""
    content = "".join(text[:most] for text in texts).encode("utf-32-le", "surrogatepass")
    return np.frombuffer(content, "<u4"), np.array(list(map(len, texts))), []


def _words(texts: list[str], most: int) -> tuple[NDArray[Any], NDArray[Any], list[str]]:
    """As `_characters`, with the words that the codes stand for."""
    known: dict[str, int] = {}
    codes, lengths = [], []
    for text in texts:
        words = WORD.findall(text.lower())
        lengths.append(len(words))
        codes += [known.setdefault(word, len(known)) for word in words[:most]]
    return np.array(codes, np.int32), np.array(lengths), list(known)

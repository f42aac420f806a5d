"""Plain text, with a client for each file or for each speaker. Its samples are pieces of that text."""

import re
import unicodedata
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt

from rayfl.core.errors import InputError, reading
from rayfl.core.text import decode_text
from rayfl.data import limits
from rayfl.data.dataset import TRAIN, Dataset
from rayfl.data.parts import Part
from rayfl.data.sources.folders import visible_entries
from rayfl.data.sources.layouts import printable, stem_of, suffix_of
from rayfl.data.sources.source import Columns, Source
from rayfl.data.tokens import WORD, Unit

_USUAL_LENGTH = 80
_NAME = r"[ \t]*(\w[^\n:]{0,59}?)[ \t]*:"
# As in a play, where a name has a line of its own after a blank one; or as in a transcript.
_SPEECH_STARTS = (
    re.compile(rf"(?:\A\s*|\n[ \t]*\n){_NAME}[ \t]*(?=\n|\Z)"),
    re.compile(rf"(?m)^{_NAME}(?=\s)"),
)


class PlainText(Source):
    """A text file, or a folder of them."""

    usual_task: ClassVar[str] = "next_token"

    path: str
    by: Literal["file", "speaker"] = "file"
    min_characters: NonNegativeInt = 0  # a client with less text is left out

    @property
    def has_clients(self) -> bool:
        return True

    def accept(self, columns: Columns) -> None:
        for key, name in columns.named():
            if (key, name) != ("order", "position"):
                raise InputError(
                    f"plain text has no column {name!r}. Only split.order: position applies to it."
                )

    def load(self, columns: Columns, seed: int) -> Dataset:
        if not columns.has_optional_label:
            raise InputError("data.source: plain text has no labels, so it takes task: next_token")
        texts, notes = self._texts()
        kept = {name: text for name, text in texts.items() if len(text) >= self.min_characters}
        if len(kept) < len(texts):
            notes.append(
                f"{len(texts) - len(kept):,} of {len(texts):,} {self.by}s have fewer than "
                f"{self.min_characters:,} characters, and are left out."
            )
        unit, length = columns.tokens.unit or "characters", columns.tokens.length or _USUAL_LENGTH
        pieces = [(name, piece) for name, text in kept.items() for piece in _pieces(text, unit, length)]
        if not pieces:
            longest = max(map(len, texts.values()))
            raise InputError(
                f"{self.path} holds too little text: no {self.by} has over {longest:,} characters"
            )
        part = Part(
            self.path,
            np.array([[piece] for _, piece in pieces], np.dtypes.StringDType()),
            np.zeros((len(pieces), 0)),
            np.array([name for name, _ in pieces], object),
            notes=tuple(notes),
            order=np.arange(len(pieces)) if columns.order else None,
            text_unit=unit,
        )
        return Dataset.of_parts([(TRAIN, part)], targets=True)

    def _texts(self) -> tuple[dict[str, str], list[str]]:
        """Each client's text, and the notices."""
        home = Path(self.path)
        if not home.exists():
            raise InputError(f"data.source.path: there is no file or folder {home}")
        files = [home]
        if home.is_dir():
            files = [path for path in visible_entries(home) if suffix_of(path) in (".txt", ".txt.gz")]
        if not files:
            raise InputError(f"data.source.path: {home} has no .txt file")
        limits.require_memory(8 * sum(path.stat().st_size for path in files), home)
        parts, notes = defaultdict(list), []
        for path in files:
            with reading(path, "text"):
                text, own_notes = decode_text(limits.read_text_file(path, "Use a part of it."), path)
            if "\0" in text:
                raise InputError(f"{path} has a NUL byte, so it is not plain text. Save it as text in UTF-8.")
            lines = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").splitlines()
            text, title = "\n".join(line.rstrip() for line in lines), printable(stem_of(path))
            notes += own_notes
            if self.by == "file":
                parts[title].append(text.strip())
                continue
            for speaker, speech in _speeches(text, path, notes):
                parts[f"{title}/{speaker}" if len(files) > 1 else speaker].append(speech)
        return {name: "\n".join(filter(None, own)) for name, own in parts.items()}, notes


def _speeches(text: str, path: Path, notes: list[str]) -> list[tuple[str, str]]:
    play, transcript = (pattern.split(text) for pattern in _SPEECH_STARTS)
    # A play's verses have colons too, but their "names" do not come back, as a transcript's do.
    is_transcript = len(transcript) > 4 * len(play) and 4 * len(set(transcript[1::2])) < len(transcript)
    before, *rest = transcript if is_transcript or len(play) == 1 else play
    if not rest:
        raise InputError(f"{path} names no speakers. A speech must begin with a name and a colon.")
    if before.strip():
        notes.append(f"{path}: the {len(before):,} characters before the first speaker are left out.")
    return [(name, speech.strip()) for name, speech in zip(rest[::2], rest[1::2], strict=True)]


def _pieces(text: str, unit: Unit, length: int) -> list[str]:
    """Of `length` tokens each, but for the last. One token alone has nothing to predict."""
    starts = range(len(text)) if unit == "characters" else [word.start() for word in WORD.finditer(text)]
    cuts = [*starts[::length], len(text)]
    pieces = [text[start:end] for start, end in pairwise(cuts)]
    return pieces[:-1] if len(starts) % length == 1 else pieces

"""All that rayfl prints passes through here, since names, labels and paths may hold any character."""

import os
import re
import sys
from collections.abc import Iterable

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

# What a terminal would obey: control characters but for tab and newline, and overrides of text direction.
_COMMANDS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, encoding: str) -> str:
    """Without control characters, and with ? for each character that `encoding` lacks."""
    return _COMMANDS.sub("", text).encode(encoding, "replace").decode(encoding)


class PlainConsole(Console):
    """Shows text as text: never as markup, and never as commands to the terminal."""

    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        super().__init__(quiet=quiet, stderr=stderr, markup=False, emoji=False, highlight=False)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        encoding = self.encoding
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=printable(segment.text, encoding))

    def on_broken_pipe(self) -> None:
        """The work goes on when the reader has left, as after `| head`."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, (sys.stderr if self.stderr else sys.stdout).fileno())
        os.close(nowhere)

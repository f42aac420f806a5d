"""The project's Markdown pages, and the parts of them that tests read."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    page.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "[a-z]*/README.md")
    for page in ROOT.glob(pattern)
)


@dataclass(frozen=True)
class Block:
    """A block of code."""

    line: int
    language: str  # empty if the block names none, or is only indented
    code: str
    file: str | None  # the NAME of "Save it as `NAME`" in the paragraph before it


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def parse(text):
    return MarkdownIt().enable("table").parse(text)


def blocks_in(text):
    blocks, introduction = [], ""
    for token in parse(text):
        if token.type == "inline":
            introduction = token.content
        elif token.type in ("fence", "code_block"):
            saved = re.search(r"Save\s+it\s+as\s+`(.+?)`", introduction)
            blocks.append(Block(token.map[0] + 1, token.info, token.content, saved[1] if saved else None))
            introduction = ""
    return blocks


def section(text, heading):
    """The text under a heading, up to the next heading of any level."""
    return re.search(rf"(?ms)^#+ {re.escape(heading)}$(.*?)(?=^#+ |\Z)", text)[1]


def tables_in(text):
    """Each table's rows below its header, as lists of cells."""
    return [
        [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()[2:]]
        for table in re.findall(r"(?m)(?:^\|.*\n)+", text)
    ]


def quoted(text):
    """The names in code font."""
    return set(re.findall(r"`(\w+)`", text))

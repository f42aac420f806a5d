"""What people type into YAML that it would read as something else, or refuse in words that do not help."""

import re
from itertools import pairwise

import yaml

TAB = "it has a tab in its indentation. Use spaces"
_BACKSLASH = "in double quotes, a backslash begins an escape. Write a path with /, or in single quotes"
# Plainer words for what the parser says about the commonest mistakes, by how it begins.
_PLAIN_PROBLEMS = {
    "mapping values are not allowed here": "a colon is out of place. Check the indentation, here and above",
    "found character '`'": "a line begins with `. Remove the ``` lines that came with an example",
    "found unknown escape character": _BACKSLASH,
    "expected escape sequence": _BACKSLASH,
}
_CURLY = "".join(map(chr, range(0x2018, 0x201F)))
_CURLY_QUOTED = re.compile(f"[{_CURLY}].*[{_CURLY}]")
# What "data\train.csv" becomes.
_MANGLED_PATH = re.compile(r"[\0\a\b\t\n\v\f\r\x1b][\w/\\-]*\.(csv|tsv|xlsx|npz|parquet|jsonl?|ya?ml|py)\b")
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,2})")
_DECIMALS = re.compile(r"\d+([eE][-+]?\d+)?")


def slip(problem: str, mark: yaml.Mark) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def is_indented_by_tab(mark: yaml.Mark) -> bool:
    end = mark.pointer or 0
    before = (mark.buffer or "")[max(end - mark.column, 0) : end]
    return "\t" in before.removesuffix(before.lstrip())


def plain_problem(error: yaml.MarkedYAMLError) -> str:
    if error.problem_mark and is_indented_by_tab(error.problem_mark):
        return TAB
    problem = str(error.problem)
    return next((plain for start, plain in _PLAIN_PROBLEMS.items() if problem.startswith(start)), problem)


def check_node(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and _CURLY_QUOTED.fullmatch(node.value):
            raise slip('curly quotes would be part of the text. Use straight ones: "', node.start_mark)
        if node.style == '"' and _MANGLED_PATH.search(node.value) and " " not in node.value:
            raise slip(_BACKSLASH, node.start_mark)
    elif isinstance(node, yaml.SequenceNode):
        for first, second in pairwise(node.value):
            # [1,5] may well be two numbers, but nobody means two by [0,05] or [1,024].
            if _is_split_number(first, second) and re.match(r"0\d", second.value):
                raise _comma_slip(first, second)
    else:
        for (_, first), (second, value) in pairwise(node.value):
            if _is_split_number(first, second) and value.value == "":
                raise _comma_slip(first, second)


def _is_split_number(first: yaml.Node, second: yaml.Node) -> bool:
    """Whether the two are digits with nothing but a comma between them."""
    return (
        second.start_mark.index == first.end_mark.index + 1
        and second.start_mark.line == first.end_mark.line
        and all(isinstance(node, yaml.ScalarNode) and node.style is None for node in (first, second))
        and bool(_NUMBER.fullmatch(first.value) and _DECIMALS.fullmatch(second.value))
    )


def _comma_slip(first: yaml.Node, second: yaml.Node) -> yaml.MarkedYAMLError:
    return slip(
        f"the comma cuts {first.value},{second.value} in two. Write a number as 0.5 or 1000, and put a space "
        "after a comma between values",
        first.start_mark,
    )

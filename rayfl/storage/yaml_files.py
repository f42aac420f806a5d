"""Reads and writes YAML: version 1.1, without its surprises in numbers, dates and repeated keys.

A YAML 1.2 parser, such as ruamel.yaml, would read `pretrained: no` as text, which is true to a user's model.
"""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from rayfl.core.errors import InputError
from rayfl.storage.settings_size import (
    MOST_BYTES,
    MOST_DIGITS,
    MOST_LEVELS,
    TOO_DEEP,
    TOO_MANY_DIGITS,
    check_size,
    over_limit,
)
from rayfl.storage.yaml_slips import TAB, check_node, is_indented_by_tab, plain_problem, slip

_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_DECIMAL = re.compile(r"[-+]?[0-9]+$")
_SIGNED_FRACTION = re.compile(r"[-+]\.[0-9]+$")
_LIKE_SPACES = "\t\N{NO-BREAK SPACE}"


class _StoredLoader(yaml.SafeLoader):
    """For what rayfl wrote. Release 1 wrote the texts `08` and `-.5` without quotes, so they stay texts."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """`1:30` and dates are text."""
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and (":" in value or tag == _TAG + "timestamp"):
            return _TAG + "str"
        return tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise slip(f"the key {key.value!r} appears twice", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # A mapping's keys must be checked before another mapping merges it, which adds keys to it.
        return super().construct_object(node, deep=True)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        """`010` is ten."""
        if len(node.value.lstrip("-+")) > MOST_DIGITS:
            raise slip(str(over_limit(TOO_MANY_DIGITS)), node.start_mark)
        return int(node.value) if _DECIMAL.match(node.value) else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """Puts quotes around text such as `1e-3`, which `_Loader` would read as something else."""

    def analyze_scalar(self, scalar: str) -> Any:
        analysis = super().analyze_scalar(scalar)
        if re.search("[\xa0\u2018-\u201e]", scalar):
            analysis.allow_flow_plain = analysis.allow_block_plain = False
        return analysis


_StoredLoader.add_constructor(_TAG + "int", _StoredLoader.construct_decimal)
_StoredLoader.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+.0123456789"))
_Dumper.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+.0123456789"))


class _Loader(_StoredLoader):
    """For what a person wrote."""

    def peek(self, index: int = 0) -> str:
        """The scanner finds the structure with this, and takes the text itself with `prefix`."""
        character = super().peek(index)
        return " " if character in _LIKE_SPACES else character

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        if not self.flow_level and self.peek() != "\0" and is_indented_by_tab(self.get_mark()):
            raise slip(TAB, self.get_mark())

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        """The scanner looks ahead, which takes longer with each open bracket."""
        if self.flow_level > MOST_LEVELS:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if node and not is_alias:
            check_node(node)
        return node


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_TAG + "int", _DECIMAL, list("-+0"))
    _kind.add_implicit_resolver(_TAG + "float", _SIGNED_FRACTION, list("-+"))


def parse_yaml(content: str | bytes, origin: str, is_stored: bool = False) -> Any:
    try:
        loader = (_StoredLoader if is_stored else _Loader)(content)
        root = _only_document(loader)
        check_size(root, _parts_of, origin)  # before any merge key is written out
        return loader.construct_document(root) if root else None
    except InputError:
        raise
    except RecursionError:
        raise over_limit(f"{origin}: {TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(error, origin)) from error
    except yaml.YAMLError as error:
        raise InputError(
            f"{origin} is not YAML text in UTF-8 or UTF-16: {str(error).splitlines()[0]}. "
            "Save it as plain text in UTF-8."
        ) from error
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise InputError(f"{origin}: not valid YAML: a value does not fit its tag ({error})") from error


def _only_document(loader: yaml.SafeLoader) -> yaml.Node | None:
    """A `---` with nothing after it is no document."""
    found = None
    while loader.check_node():
        node = loader.get_node()
        if node and node.value != "":
            if found:
                raise slip("a second document begins. Give each a file of its own", node.start_mark)
            found = node
        elif node and node.tag != _TAG + "null":
            found = found or node
    return found


def _parts_of(node: Any) -> Iterable[Any]:
    """A scalar is counted as its text."""
    if isinstance(node, yaml.MappingNode):
        parts = chain.from_iterable(node.value)
    elif isinstance(node, yaml.SequenceNode):
        parts = node.value
    else:
        return ()
    return (part.value if isinstance(part, yaml.ScalarNode) else part for part in parts)


def _syntax_message(error: yaml.MarkedYAMLError, origin: str) -> str:
    mark = error.problem_mark
    place = f"{origin}, line {mark.line + 1}, column {mark.column + 1}" if mark else origin
    message = f"{place}: not valid YAML: {plain_problem(error)}"
    if error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    return message


def read_mapping(path: Path, is_stored: bool = False) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            encoded = file.read(-1 if is_stored else MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(encoded) > MOST_BYTES and not is_stored:
        raise over_limit(
            f"{path} has more than {MOST_BYTES // 10**6} MB, the limit for a file of settings. If it holds "
            "data, name it in an experiment file as data.source"
        )
    # PyYAML decodes the bytes itself. `decode_text` would add a slow import to every command's start.
    content = parse_yaml(encoded, str(path), is_stored)
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values, such as `rounds: 100`")
    return content or {}


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)

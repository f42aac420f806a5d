"""Reads and writes YAML: version 1.1, without its surprises in numbers, dates and repeated keys.

A YAML 1.2 parser, such as ruamel.yaml, would read `pretrained: no` as text, which is true to a user's model.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from rayfl.core.errors import InputError

_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, `010` as ten, and `1:30` and dates as text. No key may appear twice."""

    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and (":" in value or tag == _TAG + "timestamp"):
            return _TAG + "str"
        return tag

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # Deep construction refuses a value that contains itself.
        return super().construct_object(node, deep=True)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """Puts quotes around text such as `1e-3`, which `_Loader` would read as a number."""


_Loader.add_constructor(_TAG + "int", _Loader.construct_decimal)
_Loader.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+.0123456789"))
_Dumper.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+.0123456789"))

# Plainer words for what the parser says about the commonest mistakes.
_PLAIN_PROBLEMS = {
    "found character '\\t' that cannot start any token": "it has a tab. Use spaces",
    "mapping values are not allowed here": "a colon is out of place. Check the indentation, here and above",
    "but found another document": "a second document begins",
}


def parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(error, origin)) from error
    except yaml.YAMLError as error:
        raise InputError(
            f"{origin} is not YAML text in UTF-8 or UTF-16: {str(error).splitlines()[0]}"
        ) from error
    except (ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{origin}: not valid YAML: a value does not fit its tag ({error})") from error


def _syntax_message(error: yaml.MarkedYAMLError, origin: str) -> str:
    mark = error.problem_mark
    place = f"{origin}, line {mark.line + 1}, column {mark.column + 1}" if mark else origin
    message = f"{place}: not valid YAML: {_PLAIN_PROBLEMS.get(str(error.problem), error.problem)}"
    if error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if mark and mark.buffer and "\N{NO-BREAK SPACE}" in mark.buffer:
        line = mark.buffer.count("\n", 0, mark.buffer.index("\N{NO-BREAK SPACE}")) + 1
        message += f". Line {line} has a no-break space, which YAML does not take for a space"
    return message


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        # PyYAML decodes the bytes itself. `decode_text` would add a slow import to every command's start.
        content = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path} must hold keys and values, such as `rounds: 100`")
    return content or {}


def dump_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)

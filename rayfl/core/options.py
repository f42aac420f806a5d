"""Strict, frozen settings, and the registries that give components their names."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from rayfl.core.errors import InputError, suggest
from rayfl.core.user_code import is_reference, load_object


def as_list(given: Any) -> list[Any]:
    """A list of the items, where a single item needs no brackets and `null` stands for none."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


# For the annotation of a tuple, so that a single item needs no brackets.
one_or_many = BeforeValidator(as_list)


class UnknownKeyError(InputError):
    def __init__(self, message: str, key: object = None) -> None:
        super().__init__(message)
        self.key = key


class Options(BaseModel):
    """Typed settings that cannot be changed, and that refuse any key they do not read."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and cls.model_config["extra"] == "forbid":
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for key in given:
                if isinstance(key, str) and ":" in key:
                    raise InputError(f"put a space after the colon in {key!r}")
                if key not in known:
                    raise UnknownKeyError(cls._unknown_key(key, given, known), key)
        return given

    @classmethod
    def _unknown_key(cls, key: str, given: Mapping[str, Any], known: set[str]) -> str:
        return f"unknown key {key!r}. {suggest(key, known)}"

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_booleans_as_numbers(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        value = validate(given)
        for written, read in zip(as_list(given), as_list(value), strict=False):
            if isinstance(written, bool) and not isinstance(read, bool):
                raise InputError(f"expected a number, not {str(written).lower()}")
        return value

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain data, with every default filled in."""
        _build_serializers(self)
        return self.model_dump(mode="json", by_alias=True, serialize_as_any=True)


def refuse_unused_keys(options: Options, keys: Collection[str], reason: str) -> None:
    """Those of `keys` that are not at their default."""
    for key in keys:
        if getattr(options, key) != type(options).model_fields[key].default:
            raise InputError(f"{key} does nothing {reason}. Remove it.")


def _build_serializers(value: Any) -> None:
    """Before 2.14, pydantic does not build a deferred class that it meets inside another's value."""
    if isinstance(value, BaseModel):
        type(value).model_rebuild()
        value = dict(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _build_serializers(item)


class Component(Options):
    """Something that an experiment chooses by name: its fields are its options."""

    paper: ClassVar[str] = ""  # that `rayfl list` credits; a subclass does not inherit the credit
    name: str = ""

    @property
    def title(self) -> str:
        """Its name in results: for the user's own, without the path of its file."""
        return self.name.rpartition(":")[2]

    @classmethod
    def _unknown_key(cls, key: str, given: Mapping[str, Any], known: set[str]) -> str:
        return f"{given.get('name') or cls.__name__} has no option {key!r}. {suggest(key, known - {'name'})}"


C = TypeVar("C", bound=Component)


@dataclass(frozen=True)
class Registry(Generic[C]):
    """The components of one kind, by name.

    `other` gives the class that stands for a name outside the registry, such as a file's path.
    Without it, `./file.py:Object` must name a subclass of `base`.
    """

    kind: str
    base: type[C]
    entries: Mapping[str, type[C]]
    other: Callable[[str], type[C] | None] | None = None

    def validator(self, default: str | None = None) -> BeforeValidator:
        """For a field's annotation. `default` is the name of a mapping that has only options."""
        return BeforeValidator(lambda given: None if given is None else self.parse(given, default))

    def parse(self, given: Any, default: str | None = None) -> C:
        """A component from its name, from a mapping of `name` and options, or from itself."""
        if isinstance(given, self.base):
            return given if given.name else given.model_copy(update={"name": self._name_of(type(given))})
        options = dict(given) if isinstance(given, Mapping) else {"name": given}
        for key, value in options.items():
            if key in self.entries and isinstance(value, Mapping) and "name" not in options:
                raise InputError(f"the name goes beside its options, as in {{name: {key}, ...}}")
        name = options.setdefault("name", default)
        if not isinstance(name, str):
            raise InputError(
                f"expected a name, or a mapping with `name` and options, not {given!r}. "
                f"{suggest('', self.entries)}"
            )
        chosen = self._lookup(name)
        self._refuse_options_of_others(name, chosen, options)
        return chosen.model_validate(options)

    def _lookup(self, name: str) -> type[C]:
        if name in self.entries:
            return self.entries[name]
        if self.other is not None:
            if found := self.other(name):
                return found
        elif is_reference(name):
            own = load_object(name)
            if not (isinstance(own, type) and issubclass(own, self.base)):
                home = "rayfl" if self.base.__name__ in dir(sys.modules["rayfl"]) else self.base.__module__
                raise InputError(f"{name} must be a subclass of {home}.{self.base.__name__}")
            return own
        if name.endswith(".py"):
            raise InputError(f"say which object in the file is the {self.kind}, as in {name}:NAME")
        raise InputError(f"unknown {self.kind} {name!r}. {suggest(name, self.entries)}")

    def _refuse_options_of_others(self, name: str, chosen: type[C], options: Mapping[str, Any]) -> None:
        if chosen.model_config["extra"] != "forbid":
            return
        for key in options.keys() - chosen.model_fields.keys():
            if owners := [other for other, entry in self.entries.items() if key in entry.model_fields]:
                raise InputError(f"{name} has no option {key!r}. It is an option of {', '.join(owners)}.")

    def _name_of(self, component: type[C]) -> str:
        names = [name for name, entry in self.entries.items() if entry is component]
        return names[0] if names else f"{component.__module__}:{component.__name__}"


Table = Registry  # its name in release 1

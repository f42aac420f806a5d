"""Sources that the user's Python gives: the result of a function, or the object itself."""

import re
from dataclasses import dataclass
from typing import Any, Self

from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.core.randomness import seeded_torch
from rayfl.core.user_code import load_object
from rayfl.data.dataset import Dataset
from rayfl.data.sources.objects import is_data, read_object
from rayfl.data.sources.source import Columns, Source

OBJECT_NAME = re.compile(r"<.+ from Python>")


class FunctionSource(Source):
    """A function that returns samples."""

    has_columns = True

    def load(self, columns: Columns, seed: int) -> Dataset:
        with failures_as_run_errors():
            function = load_object(self.name)
            with seeded_torch(seed, "source"):
                return read_object(function(), columns, self.name)


@dataclass(eq=False)
class _SampleReference:
    """Keeps the user's samples out of copies of the settings.

    A deep copy shares the samples, and a pickle drops them. Actors get them inside the federation.
    """

    content: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SampleReference, ()

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class ObjectSource(Source):
    """Samples that were passed in place of a source's name. A file holds only the name that they get here."""

    has_columns = True

    _samples: _SampleReference | None = None

    def as_written(self) -> Any:
        return self

    def load(self, columns: Columns, seed: int) -> Dataset:
        if self._samples is None or self._samples.content is None:
            raise InputError(
                f"data.source is {self.name}: an object that no file or other process holds. Pass it "
                'again, as in rayfl.run(FILE, overrides={"data.source": dataset}), or name a function '
                "that returns it: data.source=./file.py:function"
            )
        with failures_as_run_errors(), seeded_torch(seed, "source"):
            return read_object(self._samples.content, columns, self.name)


def as_source(given: Any) -> Any:
    """Wraps samples in an `ObjectSource`. Returns anything else unchanged."""
    if not (is_data(given) or hasattr(given, "__array__")):
        return given
    kind = "data" if type(given) in (dict, list, tuple) else type(given).__name__
    source = ObjectSource(name=f"<{kind} from Python>")
    source._samples = _SampleReference(given)
    return source

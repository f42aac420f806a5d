"""Reads a pickled dict of NumPy arrays, as PFLlib writes them, without running anything that the file names.

A pickle may call any function. Here it gets only stand-ins for NumPy's few constructors, which note their
arguments. The arrays are then made from those bytes, so NumPy's own unpickling never sees the file either.
"""

import pickle
import re
from functools import partial
from typing import IO, Any

import numpy as np

from rayfl.data.dataset import Array

_PLAIN_TYPE = re.compile(r"[biufUS]\d+|O[48]")
_NUMPY_MODULE = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")
_ADVICE = "rayfl reads only arrays, in plain dicts and lists"


class _PickledType:
    def __init__(self, code: Any, *_: Any) -> None:
        if not (isinstance(code, str) and _PLAIN_TYPE.fullmatch(code)):
            raise ValueError(f"it holds an array of the type {code!r}. {_ADVICE}")
        self._code, self._byte_order = code, "="

    def __setstate__(self, state: Any) -> None:
        self._byte_order = state[1] if state[1] in ("<", ">") else "="

    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self._code[0] == "O" else self._byte_order + self._code)


class _PickledArray:
    def __init__(self, *state: Any) -> None:
        self._state = state

    def __setstate__(self, state: Any) -> None:
        self._state = state[-4:]

    def contents(self) -> Any:
        """An array; or, for an array of Python's objects, a list of them."""
        shape, kind, is_by_columns, content = self._state
        if (dtype := kind.dtype()).hasobject:
            return list(content)
        array = np.frombuffer(content, dtype).reshape(shape, order="F" if is_by_columns else "C")
        return array.astype(dtype.newbyteorder("="), order="C")


_STAND_INS: dict[str, Any] = {
    "dtype": _PickledType,
    "ndarray": lambda *_: _PickledArray(),
    "_reconstruct": lambda *_: _PickledArray(),
    "_frombuffer": lambda content, kind, shape, order: _PickledArray(shape, kind, order == "F", content),
    "scalar": lambda kind, content: _PickledArray((), kind, False, content),
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if _NUMPY_MODULE.fullmatch(module) and name in _STAND_INS:
            return partial(_STAND_INS[name])  # a new object, since a pickle may set attributes on it
        raise ValueError(f"it holds the Python object {module}.{name}, which was not run. {_ADVICE}")


def read_pickled_arrays(content: IO[bytes]) -> dict[str, Array]:
    """Of a dict that NumPy has saved as an array of one object. `content` is past that array's header."""
    found = _ArrayUnpickler(content).load()
    items = found.contents() if isinstance(found, _PickledArray) else None
    if not (isinstance(items, list) and len(items) == 1 and isinstance(items[0], dict)):
        raise ValueError(f"its pickled entry is no dict. {_ADVICE}")
    return {str(name): _array(name, value) for name, value in items[0].items()}


def _array(name: Any, value: Any) -> Array:
    if isinstance(value, _PickledArray):
        value = value.contents()
    if not isinstance(value, list | tuple):
        return _item(name, value)
    items = [_item(name, item) for item in value]
    if len({item.shape for item in items}) > 1:
        raise ValueError(f"the samples in {name!r} differ in shape")
    return np.array(items)


def _item(name: Any, value: Any) -> Array:
    """An array, a number or a text, or a flat list of numbers."""
    if isinstance(value, _PickledArray):
        value = value.contents()
    is_flat = isinstance(value, list | tuple) and all(isinstance(one, int | float) for one in value)
    if not (is_flat or isinstance(value, np.ndarray | int | float | str)):
        raise ValueError(f"{name!r} is neither an array nor a list of arrays or of numbers")
    return np.asarray(value)

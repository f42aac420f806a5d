"""Finds the inputs in Python's objects, where a sample has several, or sequences of unequal length."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_MOST_PARTS = 4


def from_tensor(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value


def copied_sample(value: Any) -> Any:
    """A dataset may reuse its buffers."""
    if isinstance(value, Mapping):
        return {name: copied_sample(part) for name, part in value.items()}
    if _has_parts(value):
        parts = list(map(copied_sample, value))
        return parts if isinstance(value, list) else tuple(parts)
    value = from_tensor(value)
    return value.copy() if hasattr(value, "copy") else value


def _has_parts(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return any(hasattr(part, "shape") or isinstance(part, list) for part in (*value[:1], *value[-1:]))


def sample_bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        value = tuple(value.values())
    return sum(map(sample_bytes, value)) if _has_parts(value) else np.asarray(value).nbytes


def are_several(values: Mapping[Any, Any] | tuple[Any, ...]) -> bool:
    """Whether these are inputs that each have all the samples, as in `((ids, mask), y)`.

    A longer tuple is the samples of one input.
    """
    parts = list(values.values() if isinstance(values, Mapping) else values)
    if not parts or not all(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts):
        return False
    lengths = set(map(len, parts))
    return isinstance(values, Mapping) or (len(lengths) == 1 and len(parts) <= _MOST_PARTS < lengths.pop())


def rows_by_input(name: str, samples: Any) -> dict[str, list[Any]]:
    """Of samples that make no array of one shape. A tuple or a dict is several inputs."""
    first = samples[0]
    keys: Any
    if isinstance(first, Mapping):
        keys = {str(key): key for key in first}
    elif _has_parts(first) and (isinstance(first, tuple) or len(set(map(np.shape, first))) > 1):
        keys = {f"{name}[{place}]": place for place in range(len(first))}
    else:
        return {name: [_array(sample) for sample in samples]}
    for row, sample in enumerate(samples):
        if isinstance(first, Mapping):
            is_alike = isinstance(sample, Mapping) and sample.keys() == first.keys()
        else:
            is_alike = isinstance(sample, list | tuple) and len(sample) == len(first)
        if not is_alike:
            raise ValueError(f"row {row} has other parts than row 0, which has {', '.join(keys)}")
    return {title: [_array(sample[key]) for sample in samples] for title, key in keys.items()}


def _array(value: Any) -> Any:
    return np.asarray([from_tensor(part) for part in value] if _has_parts(value) else from_tensor(value))

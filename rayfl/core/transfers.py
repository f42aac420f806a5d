"""Moves many tensors between the CPU and a GPU as one buffer. The host has to wait for each copy."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rayfl.core.tensors import Tensors, bytes_of, copied

_ALIGNMENT = 512  # bytes, as of CUDA's own allocations. A kernel may round differently at another


def uploaded(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Contiguous copies of CPU tensors."""
    starts = list(accumulate((-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in tensors), initial=0))
    places = [slice(start, start + tensor.nbytes) for start, tensor in zip(starts, tensors, strict=False)]
    buffer = torch.empty(starts[-1], dtype=torch.uint8)
    for place, tensor in zip(places, tensors, strict=True):
        buffer[place] = bytes_of(tensor.detach().contiguous())
    buffer = buffer.to(device)
    # With `data`, a change to one of them does not count as a change to the others.
    return [buffer[place].view(t.dtype).view(t.shape).data for place, t in zip(places, tensors, strict=True)]


def copied_together(groups: Sequence[Tensors], device: torch.device) -> list[Tensors]:
    """As `copied`, for each of several groups of CPU tensors."""
    if device.type == "cpu":
        return [copied(group) for group in groups]
    results = [dict(sorted(group.items())) for group in groups]
    travelling = []
    for group in results:
        for name, tensor in group.items():
            if tensor.is_cpu and not (device.type == "mps" and tensor.dtype == torch.float64):
                travelling.append((group, name))
            else:
                group |= copied({name: tensor}, device)
    if travelling:
        arrived = uploaded([group[name] for group, name in travelling], device)
        for (group, name), tensor in zip(travelling, arrived, strict=True):
            group[name] = tensor
    return results


def download_in_place(holders: Iterable[dict[str, Any]]) -> None:
    """Replace each of these dicts' tensors that is on a GPU by a copy on the CPU."""
    places = [
        (holder, name)
        for holder in holders
        for name, value in holder.items()
        if isinstance(value, Tensor) and not value.is_cpu
    ]
    if not places:
        return
    tensors = [holder[name].detach().contiguous() for holder, name in places]
    parts = torch.cat(list(map(bytes_of, tensors))).cpu().split([tensor.nbytes for tensor in tensors])
    for (holder, name), tensor, part in zip(places, tensors, parts, strict=True):
        holder[name] = torch.empty(tensor.shape, dtype=tensor.dtype)
        bytes_of(holder[name]).copy_(part)

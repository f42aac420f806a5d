"""An experiment's `compression`: what a client sends in place of its update, and how many bytes that takes.

With error feedback (Karimireddy et al., "Error Feedback Fixes SignSGD and other Gradient Compression
Schemes", ICML 2019), a client keeps what it has not sent, and adds that to its next update.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.options import Component, Registry
from rayfl.core.tensors import Tensors, as_vector, first_not_finite, from_vector
from rayfl.simulation.updates import UPDATE, VECTOR, RoundStep, Uploads, VectorLayout, update_of

ERROR = "rayfl.compression.error"  # in a client's state
_FLOAT_BYTES = 4


class Compressor(Component):
    error_feedback: bool = False

    @abstractmethod
    def compress(self, update: Tensors, generator: torch.Generator) -> tuple[Tensors, int]:
        """The update as the server would decode it, and the bytes that the message would take.

        `update` has the change of each uploaded parameter. `generator` is the client's own, on the CPU.
        """


class Quantize(Compressor):
    """Rounds each entry at random to one of 2^bits levels between its tensor's least and greatest."""

    paper = "Suresh et al., 2017"
    bits: int = Field(8, ge=1, le=16)

    def compress(self, update: Tensors, generator: torch.Generator) -> tuple[Tensors, int]:
        size = sum(math.ceil(self.bits * one.numel() / 8) + 2 * _FLOAT_BYTES for one in update.values())
        return {name: self._rounded(tensor, generator) for name, tensor in update.items()}, size

    def _rounded(self, tensor: Tensor, generator: torch.Generator) -> Tensor:
        top = 2**self.bits - 1
        low, high = tensor.aminmax()
        spacing = (high - low) / top
        position = (tensor - low).div_(spacing.where(spacing > 0, 1))
        uniform = torch.rand(tensor.shape, generator=generator).to(tensor)
        return position.add_(uniform).floor_().clamp_(max=top).mul_(spacing).add_(low)


class TopK(Compressor):
    """Sends the share of the entries that are largest in size."""

    paper = "Stich et al., 2018"
    share: float = Field(0.01, gt=0, le=1)
    error_feedback: bool = True

    def compress(self, update: Tensors, generator: torch.Generator) -> tuple[Tensors, int]:
        vector = as_vector(update)
        sizes, length = vector.abs().cpu().numpy(), len(vector)
        count = max(math.ceil(round(self.share * length, 6)), 1)
        # NumPy finds the threshold several times faster than torch.topk, which also breaks ties in any way.
        least = np.partition(sizes, length - count)[length - count]
        kept = sizes > least
        kept[np.flatnonzero(sizes == least)[: count - np.count_nonzero(kept)]] = True
        position_bits = min(length, count * (length - 1).bit_length())  # a bitmap, or indices
        sent = vector.mul_(torch.from_numpy(kept).to(vector))
        return from_vector(sent, update), _FLOAT_BYTES * count + math.ceil(position_bits / 8)


COMPRESSORS = Registry("compressor", Compressor, {"quantize": Quantize, "top_k": TopK})


@dataclass(frozen=True)
class Compression(RoundStep):
    compressor: Compressor
    layout: VectorLayout

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        vector = update_of(uploads)
        if first_not_finite({VECTOR: vector}):
            return uploads  # a compressor could hide the divergence
        has_feedback = self.compressor.error_feedback
        if ERROR in client.state:
            vector.add_(client.state[ERROR])
        given = self.layout.split(vector.clone() if has_feedback else vector)  # it may be changed in place
        tensors, size = self._checked(self.compressor.compress(given, client.generator("rayfl.compression")))
        sent = self.layout.join(tensors).to(vector.device)
        if has_feedback:
            client.state[ERROR] = vector.sub_(sent)
        return uploads | {UPDATE: replace(uploads[UPDATE], tensors={VECTOR: sent}, declared_bytes=size)}

    def _checked(self, result: object) -> tuple[Tensors, int]:
        who = f"compression: {self.compressor.title}.compress"
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
            raise InputError(f"{who} must return a pair: a dict of tensors, and the number of bytes")
        tensors, size = result
        for name, shape in self.layout.shapes.items():
            if not isinstance(tensors.get(name), Tensor) or tensors[name].shape != shape:
                raise InputError(
                    f"{who} must return {name!r} as the server would decode it, in the shape {shape}"
                )
        if isinstance(size, Tensor) and size.numel() == 1:
            size = size.item()
        if not isinstance(size, Integral) or size < 0:
            raise InputError(f"{who} must count the bytes as a whole number of at least 0, not {size!r}")
        return tensors, int(size)

"""A client's update as one vector: the form in which faults, clipping, compression and robust rules take it.

The vector is the change of the parameters that the client uploads. Running statistics and counters are no
part of it, since a variance that is noised or reversed can turn negative. They stay in the upload `weights`.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.server import Server
from rayfl.core.tensors import Tensors
from rayfl.core.uploads import Upload
from rayfl.simulation.aggregation import UpdateStep

UPDATE = "rayfl.update"  # the key of the upload
VECTOR = "vector"  # the name of its one tensor
Uploads = dict[str, Upload]


@dataclass(frozen=True)
class VectorLayout:
    """Where each uploaded parameter lies in the vector."""

    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype

    @cached_property
    def _sizes(self) -> list[int]:
        return [torch.Size(shape).numel() for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def split(self, vector: Tensor) -> Tensors:
        """Views of the vector."""
        parts = zip(self.shapes.items(), vector.split_with_sizes(self._sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def join(self, tensors: Tensors) -> Tensor:
        return torch.cat([tensors[name].flatten() for name in self.shapes]).to(self.dtype)


class RoundStep(UpdateStep):
    """A step that leaves an algorithm's closing phase alone."""

    acts_in_closing_phase = False


def update_of(uploads: Uploads) -> Tensor:
    """It belongs to the steps, which may change it in place."""
    return uploads[UPDATE].tensors[VECTOR]


def with_update(uploads: Uploads, vector: Tensor) -> Uploads:
    return uploads | {UPDATE: replace(uploads[UPDATE], tensors={VECTOR: vector})}


@dataclass(frozen=True)
class Differences(RoundStep):
    """The first step. Clients send the vector in place of their parameters, and the server adds it on."""

    tells_clients_apart = False

    layout: VectorLayout
    parameters: frozenset[str]  # all of the model's
    weighs_equally: bool

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        sent = uploads["weights"]
        tensors = sent.formed()
        if isinstance(sent.weight, dict) or tensors.keys() & self.parameters != self.layout.shapes.keys():
            raise InputError(
                f"in round {client.round} the algorithm masks its weights, or uploads other parameters than "
                "in round 1. privacy, compression, aggregation, attack and asynchronous need the same "
                "parameters from every client. Remove that section, or choose another algorithm."
            )
        vector = torch.empty(self.layout.size, dtype=self.layout.dtype, device=client.device)
        for name, part in self.layout.split(vector).items():
            torch.sub(tensors[name], start[name], out=part)
        weight = 1.0 if self.weighs_equally else sent.weight
        buffers = {name: tensor for name, tensor in tensors.items() if name not in self.parameters}
        return uploads | {
            "weights": Upload("mean", buffers, weight),
            UPDATE: Upload("mean", {VECTOR: vector}, weight),
        }

    def on_server(self, server: Server) -> None:
        for name, change in self.layout.split(server.received.pop(UPDATE)[VECTOR]).items():
            old = server.weights[name]
            server.received["weights"][name] = (old + change).to(old.dtype)

"""A federation: shared arrays, in which each client is a range of row numbers for each split."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayfl.core.heartbeat import beat
from rayfl.core.notices import Caution
from rayfl.core.packing import Packing
from rayfl.data.augmentations import Augmentation, augment
from rayfl.data.cache import prefetch, remembered_hash
from rayfl.data.client_scaling import ClientScaling
from rayfl.data.dataset import Array, are_instructions
from rayfl.data.tokens import Unit
from rayfl.data.unread import block_rows

JACKKNIFE_BLOCKS = 20


@dataclass(frozen=True)
class Rows:
    """One split's row numbers, grouped by client."""

    numbers: Array
    offsets: Array  # client i has numbers[offsets[i] : offsets[i + 1]]

    def of(self, client: int) -> Array:
        return self.numbers[self.offsets[client] : self.offsets[client + 1]]

    def sizes(self, clients: Array | None = None) -> Array:
        return np.diff(self.offsets) if clients is None else self.offsets[clients + 1] - self.offsets[clients]

    def of_clients(self, clients: Array) -> "Rows":
        sizes = self.sizes(clients)
        offsets = np.concatenate([[0], sizes.cumsum()])
        places = np.arange(offsets[-1]) + np.repeat(self.offsets[clients] - offsets[:-1], sizes)
        return Rows(self.numbers[places], offsets)


class Resident(NamedTuple):
    """Copies of a federation's arrays, on the device that trains."""

    x: Tensor
    y: Tensor
    scaling: tuple[Tensor, ...]  # its scale and its offset, if it has them


@dataclass(frozen=True)
class Federation:
    x: Array  # 8-bit images where it can be, and mapped from disk if large; `samples` converts a batch
    y: Array
    splits: dict[str, Rows]
    names: Array  # each client's id, as text
    classes: tuple[str, ...]  # none unless each sample has one class
    scale: Array | None = None  # by channel: a model sees x * scale + offset
    offset: Array | None = None
    augmentations: tuple[Augmentation, ...] = ()
    encoding: dict[str, Any] | None = None  # how a table's columns became `x`, as plain data
    notes: tuple[str, ...] = ()  # notices about how the source was read
    answers: Array | None = None  # each sample's answer as text; set once `x` holds int32 tokens
    resident: Resident | None = None
    # The row numbers of the source's own test set, in its order and with no client's shift. Rows that no
    # client holds lie at the end of `x`.
    central: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    jackknife_block: Array | None = None  # of each row; see evaluation/jackknife.py
    packing: Packing | None = None  # if a row of `x` has several inputs, or a sequence that may be shorter
    has_sequence_labels: bool = False  # whether `y` has a label for each position of those sequences
    label_names: tuple[str, ...] = ()  # of a sample's several labels
    text_unit: Unit | None = None
    has_pretrained_tokens: bool = False  # whether the model's own tokenizer has made `x`
    client_scaling: ClientScaling | None = None

    @property
    def clients(self) -> int:
        return len(self.names)

    @property
    def is_text(self) -> bool:
        """Whether a sample is still strings."""
        return self.x.dtype.kind == "T"

    @property
    def holds_instructions(self) -> bool:
        return are_instructions(self.x)

    @property
    def train(self) -> Rows:
        return self.splits["train"]

    @property
    def held_out(self) -> list[str]:
        """The splits to score models on."""
        return [split for split in ("val", "test") if len(self.splits[split].numbers)]

    @property
    def draws(self) -> int:
        """How many uniform numbers the augmentation of one sample takes."""
        return sum(augmentation.draws for augmentation in self.augmentations)

    def of_clients(self, clients: Array) -> "Federation":
        """These clients alone, numbered from 0. Their rows keep their numbers."""
        splits = {name: rows.of_clients(clients) for name, rows in self.splits.items()}
        return replace(self, splits=splits, names=self.names[clients])

    def on(self, device: torch.device) -> "Federation":
        x, y = (torch.tensor(array, device=device) for array in (self.x, self.y))
        return replace(self, resident=Resident(x, y, self._scaling(device)))

    def samples(
        self,
        rows: Array | Tensor,
        uniform: Array | Tensor | None = None,
        device: torch.device | str = "cpu",
        longest: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Model inputs and labels; augmented if `uniform` gives `draws` numbers for each row.

        Sequences are cut to the longest of the batch. If the samples are resident, `rows` and `uniform` may
        be on their device too. Then `longest` gives that length, since finding it would wait for the device.
        """
        beat()
        if self.resident:
            index = rows if isinstance(rows, Tensor) else torch.tensor(rows, device=self.resident.x.device)
            x, y, scaling = self.resident.x[index], self.resident.y[index], self.resident.scaling
        else:
            assert not isinstance(rows, Tensor)
            prefetch(self.x, rows)
            x, y, scaling = (
                torch.from_numpy(self.x[rows]),
                torch.from_numpy(self.y[rows]),
                self._scaling(device),
            )
        longest = longest if isinstance(rows, Tensor) else self.longest(rows)
        if self.packing and longest:
            x = x[:, : self.packing.width(longest)].contiguous()
            y = y[:, :longest].contiguous() if self.has_sequence_labels else y
        # Memory that torch allocates always has the same alignment, so kernels always round the same way.
        x = x.to(device, torch.float32 if self.answers is None else x.dtype, copy=not self.resident)
        if uniform is not None:
            x = augment(x, torch.as_tensor(uniform).to(device), self.augmentations)
        if scaling:
            x.mul_(scaling[0]).add_(scaling[1])
        return x, y.to(device)

    def longest(self, rows: Array) -> int | None:
        """The length of these rows' longest sequence. None if the samples have one length."""
        if not (self.packing and self.packing.step and len(rows)):
            return None
        return max(int(self.x[np.asarray(rows)[:, None], self.packing.length_columns].max()), 1)

    def whole_samples(self, rows: Array) -> tuple[Tensor, Tensor]:
        """As `samples`, but padded to the longest sequence of all."""
        return replace(self, packing=None).samples(rows)

    def _scaling(self, device: torch.device | str) -> tuple[Tensor, ...]:
        arrays = () if self.scale is None else (self.scale, self.offset)
        return tuple(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays)

    def class_counts(self) -> tuple[Array, Array, Array]:
        """Three parallel arrays: a client, a class, and the client's number of training samples of it."""
        if not self.classes:
            return (np.zeros(0, np.int64),) * 3
        owners = np.repeat(np.arange(self.clients), self.train.sizes())
        classes = len(self.classes)
        pairs, counts = np.unique(owners * classes + self.y[self.train.numbers], return_counts=True)
        return pairs // classes, pairs % classes, counts

    def digest(self) -> str:
        """A hash of the clients' samples and of who holds them. Rows that only `central` has are left out."""
        held = sum(len(rows.numbers) for rows in self.splits.values())
        owners = [array for rows in self.splits.values() for array in (rows.numbers, rows.offsets)]
        return self._hash(np.arange(len(self.x))[:held], self.y[:held], *owners)

    def central_digest(self) -> str:
        """A hash of the samples and labels of the source's own test set."""
        return self._hash(self.central, self.y[self.central])

    def _hash(self, rows: Array, *others: Array) -> str:
        """Of those rows of `x`, and then of the other arrays."""
        buffers, shape = [np.ascontiguousarray(array).data for array in others], self.x.shape[1:]

        def answer() -> str:
            result, step = hashlib.sha256(str((len(rows), *shape)).encode()), block_rows(shape, self.x.dtype)
            if self.is_text:
                result.update(json.dumps(self.x[rows].tolist()).encode())
            else:
                for first in range(0, len(rows), step):
                    result.update(np.ascontiguousarray(self.x[rows[first : first + step]]).data)
            for buffer in buffers:
                result.update(buffer)
            return result.hexdigest()

        return remembered_hash(self.x, [np.ascontiguousarray(rows).data, *buffers], answer)

    def notices(self) -> list[str]:
        """What the user should know about how the source was read, and about clients that lack a split."""
        notices = list(self.notes)
        for split in ("train", *self.held_out):
            empty = self.names[self.splits[split].sizes() == 0]
            if len(empty):
                effect = "they are never sampled" if split == "train" else f"{split} scores leave them out"
                examples = ", ".join(empty[:5]) + (", ..." if len(empty) > 5 else "")
                notice = (
                    f"{len(empty)} of {self.clients} clients ({examples}) have no {split} data: {effect}."
                )
                notices.append(notice if split == "val" else Caution(notice))
        return notices

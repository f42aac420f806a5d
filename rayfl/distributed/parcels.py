"""Sends a run to other processes. Samples that are mapped from disk are copied to each node's own cache."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from numpy.typing import NDArray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfl.core.errors import RunError
from rayfl.core.heartbeat import beat
from rayfl.data import cache
from rayfl.data.cache import PendingSamples, SamplesLayout
from rayfl.data.unread import block_rows
from rayfl.distributed.nodes import this_node

_BLOCKS_AHEAD = 3


@dataclass(frozen=True)
class _CachedSamples:
    node: str
    entry: Path
    layout: SamplesLayout
    notices: list[str]

    def fetch(self) -> None:
        """Unless this node has them, or sees the sender's."""
        if cache.find_copy(self.entry) is not None:
            return
        try:
            with cache.locked(self.entry.name):
                if cache.find_copy(self.entry) is None:
                    cache.make_room(self.layout.nbytes)
                    cache.write_entry(
                        self.entry.name, PendingSamples(self.layout, self._runs(), self.notices)
                    )
        except OSError as error:
            raise RunError(
                f"the node {ray.util.get_node_ip_address()} cannot keep the samples in "
                f"{cache.cache_folder()}: {error.strerror}. Start Ray there with another XDG_CACHE_HOME."
            ) from error

    def _runs(self) -> Iterator[tuple[int, NDArray[Any]]]:
        path, (shape, dtype) = str(self.entry / cache.SAMPLES_FILE), self.layout
        step = block_rows(shape[1:], dtype)

        # A nested function travels whole, so its process need not import PyTorch.
        def read(first: int) -> tuple[int, Any]:
            import numpy as np

            return first, np.array(np.load(path, mmap_mode="r")[first : first + step])

        there = NodeAffinitySchedulingStrategy(self.node, soft=False)
        reader: Any = ray.remote(read).options(num_cpus=0, scheduling_strategy=there)
        asked: deque[Any] = deque()
        for first in range(0, shape[0], step):
            asked.append(reader.remote(first))
            if len(asked) > _BLOCKS_AHEAD:
                yield ray.get(asked.popleft())
                beat()
        yield from map(ray.get, asked)


@dataclass(frozen=True)
class Parcel:
    """It is small. Ray fetches its content only when it is opened."""

    reference: Any
    samples: _CachedSamples | None

    @classmethod
    def of(cls, content: object, x: NDArray[Any]) -> "Parcel":
        """`x` has the samples of the federation in `content`."""
        samples = None
        if entry := cache.entry_of(x):
            samples = _CachedSamples(
                this_node(), entry, SamplesLayout(x.shape, x.dtype), cache.notices_of(entry)
            )
        return cls(ray.put(content), samples)

    def open(self) -> Any:
        if self.samples:
            self.samples.fetch()
        return ray.get(self.reference)

"""Hands each trial its work through Ray, so other nodes need no files. It imports nothing slow."""

from rayfl.distributed.parcels import Parcel


class Mailbox:
    """An actor. It never opens a parcel."""

    def __init__(self) -> None:
        self._items: dict[str, Parcel] = {}

    def put(self, key: str, item: Parcel) -> None:
        self._items[key] = item

    def get(self, key: str) -> Parcel:
        return self._items[key]

    def discard(self, key: str) -> None:
        del self._items[key]

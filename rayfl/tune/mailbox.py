"""Hands each trial its work through Ray, so other nodes need no files. It imports nothing slow."""

from typing import Any


class Mailbox:
    """An actor. It holds references, inside lists so that Ray does not fetch them."""

    def __init__(self) -> None:
        self._items: dict[str, list[Any]] = {}

    def put(self, key: str, item: list[Any]) -> None:
        self._items[key] = item

    def get(self, key: str) -> list[Any]:
        return self._items[key]

    def discard(self, key: str) -> None:
        del self._items[key]

"""A generated source of instructions, so that a language model's example needs no files."""

from collections.abc import Callable
from typing import ClassVar

from pydantic import Field

from rayfl.core.randomness import generator
from rayfl.data.dataset import TRAIN, Dataset
from rayfl.data.sources.instructions import text_dataset
from rayfl.data.sources.source import Columns, Source

_KINDS = {
    "animal": ("cat", "dog", "horse", "fox", "bear", "wolf", "sheep", "mouse"),
    "colour": ("red", "green", "blue", "yellow", "black", "white", "pink", "brown"),
    "food": ("bread", "rice", "cheese", "apple", "soup", "cake", "milk", "corn"),
}
_KIND_OF = {word: kind for kind, words in _KINDS.items() for word in words}
_GAMES: dict[str, tuple[str, Callable[[list[str]], str]]] = {
    "count": ("How many words are there?", lambda words: ("two", "three", "four")[len(words) - 2]),
    "kind": ("What kind of thing is the first word?", lambda words: _KIND_OF[words[0]]),
    "last": ("Repeat the last word.", lambda words: words[-1]),
    "reverse": ("Write the words backwards.", lambda words: " ".join(reversed(words))),
}


class WordGames(Source):
    """Four tasks on short lists of words. Each is a client, and no list recurs within a task."""

    usual_task: ClassVar[str] = "generation"
    samples: int = Field(100, ge=4, le=1500)  # of each task

    @property
    def has_clients(self) -> bool:
        return True

    def load(self, columns: Columns, seed: int) -> Dataset:
        texts, tasks = [], []
        for task, (instruction, solve) in _GAMES.items():
            random = generator(seed, "word_games", task)
            lists: dict[str, list[str]] = {}
            while len(lists) < self.samples:
                words = random.choice(list(_KIND_OF), random.integers(2, 5), replace=False).tolist()
                lists[" ".join(words)] = words
            texts += [(instruction, text, solve(words)) for text, words in lists.items()]
            tasks += [task] * self.samples
        return text_dataset(texts, tasks, [TRAIN] * len(tasks), tasks)

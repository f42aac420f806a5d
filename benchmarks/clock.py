"""A callback that notes when each round ended, in the run's folder."""

import json
import time
from pathlib import Path
from typing import Any

import rayfl


class Clock(rayfl.Callback):
    def on_start(self, config: dict[str, Any], folder: Path) -> None:
        self.file = folder / "ends.json"
        self.origin: float | None = None
        self.ends: list[float] = []

    def on_round(self, row: dict[str, float]) -> None:
        # This is called after the round's evaluation, which the other sides do not time. So use `elapsed`.
        if self.origin is None:
            self.origin = time.time() - row["elapsed"]
        self.ends.append(self.origin + row["elapsed"])

    def on_end(self, result: rayfl.Result) -> None:
        self.file.write_text(json.dumps(self.ends))

"""A callback that notes when each round ended, in the run's folder."""

import json
import time
from pathlib import Path
from typing import Any

import rayfl


class Clock(rayfl.Callback):
    def on_start(self, config: dict[str, Any], folder: Path) -> None:
        self.file, self.origin, self.ends = folder / "ends.json", 0.0, []

    def on_round(self, row: dict[str, float]) -> None:
        # A round is told of only after its evaluation, which the other sides do not time.
        self.origin = self.origin or time.time() - row["elapsed"]
        self.ends.append(self.origin + row["elapsed"])

    def on_end(self, result: rayfl.Result) -> None:
        self.file.write_text(json.dumps(self.ends))

"""A callback that notes when each round ended, in the run's folder."""

import json
import time
from pathlib import Path
from typing import Any

import rayfl


class Clock(rayfl.Callback):
    def on_start(self, config: dict[str, Any], folder: Path) -> None:
        self.file, self.ends = folder / "ends.json", []

    def on_round(self, row: dict[str, float]) -> None:
        self.ends.append(time.time())

    def on_end(self, result: rayfl.Result) -> None:
        self.file.write_text(json.dumps(self.ends))

"""A run's curves, for TensorBoard."""

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardLog:
    """Replaces the folder's earlier log. A resumed run adds its saved rounds again, so each appears once."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for old in folder.glob("events.out.tfevents.*.rayfl"):
            old.unlink()
        # TensorBoard's EventFileWriter wraps this writer in a thread, which makes `add` slower.
        self._records = RecordWriter((folder / f"events.out.tfevents.{int(time.time())}.rayfl").open("wb"))
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def add(self, round: int, scalars: Mapping[str, float | None]) -> None:
        values = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in scalars.items()
            if value is not None and tag != "round"
        ]
        event = Event(wall_time=time.time(), step=round, summary=Summary(value=values))
        self._records.write(event.SerializeToString())
        self._records.flush()

    def close(self) -> None:
        self._records.close()

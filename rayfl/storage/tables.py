"""Parquet files that carry the format's version."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rayfl.core.errors import InputError
from rayfl.storage.checkpoints import Log
from rayfl.storage.files import FORMAT, atomically

_COUNTS = (
    "round",
    "participants",
    "excluded",
    "available",
    "dropped",
    "stragglers",
    "late",
    "bytes_up",
    "bytes_down",
)


def write_table(path: Path, table: pa.Table) -> None:
    with atomically(path) as scratch:
        pq.write_table(table.replace_schema_metadata({"rayfl_format": str(FORMAT)}), scratch)


def read_table(path: Path) -> pa.Table:
    """An empty table where the run has not got as far as writing one."""
    if not path.exists():
        return pa.table({})
    try:
        return pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet ({str(error).rstrip('.')}). To write it again, repeat the "
            "command that made its folder, with the same --out. Finished rounds are kept."
        ) from error


def is_readable(path: Path) -> bool:
    try:
        read_table(path)
    except InputError:
        return False
    return True


def rounds_table(log: Log) -> pa.Table:
    """Evaluation columns are empty in the rounds that were not evaluated."""
    names = dict.fromkeys(name for row in log for name in row)
    schema = pa.schema([(name, pa.int64() if name in _COUNTS else pa.float64()) for name in names])
    return pa.Table.from_pylist(log, schema)

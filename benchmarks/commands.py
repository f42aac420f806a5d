"""Runs what is timed in a process of its own."""

import subprocess
import sys
from pathlib import Path


def python(*arguments: object, interpreter: Path | None = None) -> str:
    command = [str(interpreter or sys.executable), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=BENCHMARKS, capture_output=True, text=True)


def test_every_benchmark_imports():
    ended = python("-c", "import " + ", ".join(path.stem for path in BENCHMARKS.glob("*.py")))
    assert ended.returncode == 0, ended.stderr


def test_what_switches_a_fast_path_off_is_still_there():
    script = """
import pkgutil, fast_paths
for path in fast_paths.PATHS.values():
    for name in path.off:
        pkgutil.resolve_name(f"rayfl.{name}")
"""
    ended = python("-c", script)
    assert ended.returncode == 0, ended.stderr

"""Times whole commands against release 1, which it takes from the git history.

    python benchmarks/waiting.py [--repeats N] [MEASURE ...]

Run nothing else on the machine meanwhile.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

from targets import Target, run_targets

ROOT, RELEASE_1 = Path(__file__).parents[1], "1e7738c"


def seconds_of_demo(code: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        began, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(code)}
        command = sys.executable, "-m", "rayfl", "demo"
        subprocess.run(command, cwd=out, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began


@cache
def warm_caches(code: Path) -> None:
    seconds_of_demo(code)


def demo_ratio(released: Path) -> float:
    for code in (released, ROOT):
        warm_caches(code)
    before, now = seconds_of_demo(released), seconds_of_demo(ROOT)
    print(f"  the demo: {now:.1f} s, and {before:.1f} s in release 1")
    return now / before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", RELEASE_1], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        what = "The demo on Ray, over release 1's"
        run_targets(__doc__, {"demo": Target(what, partial(demo_ratio, Path(scratch)), most=0.6)})

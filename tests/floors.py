"""Prints the oldest dependencies that pyproject.toml allows, as pins, for `make floors`."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    for lines in (project["dependencies"], *extras):
        for line in lines:
            print(re.sub(r">=([\w.]+).*", r"==\1", line))

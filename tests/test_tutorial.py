"""docs/tutorial.md, as it is written, but in this process."""

import re
import runpy
import shlex
from pathlib import Path

from typer.testing import CliRunner

from rayfl.cli import app

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text("utf-8")


def test_the_tutorial_goes_from_a_csv_file_to_a_studys_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name, content in re.findall(r"(?s)Save it as `(.+?)`.*?```\w+\n(.*?)```", PAGE):
        Path(name).write_text(content)
    assert len(Path("method.py").read_text().splitlines()) < 30
    runpy.run_path("make_data.py")

    outputs = {}
    for line in re.findall(r"(?m)^rayfl (.*)", PAGE):
        words = shlex.split(line)
        quicker = ["rounds=5", "trials=1", "seeds=[1,2]"] * (words[0] == "study")
        done = CliRunner().invoke(app, [*words, "runtime.backend=local", "report=false", *quicker])
        assert done.exit_code == 0, done.output
        outputs[words[0]] = done.output
    assert list(outputs) == ["inspect", "check", "run", "export", "study"]
    assert "passed    Reduces to fedper" in outputs["check"]
    assert "cohort" in outputs["run"]
    rows = dict(re.findall(r"(?m)^\| (\w+) \| ([\d.]+) ±", Path("runs/study/table.md").read_text("utf-8")))
    assert list(rows) == ["FedAvg", "Local", "Tethered"]
    assert min(map(float, rows.values())) > 60

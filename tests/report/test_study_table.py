import csv
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from rayfl.report.study_statistics import paired_interval
from rayfl.report.table_files import write_study_tables
from rayfl.runner.sweep_result import SweepResult
from rayfl.storage.sweep_folder import DIFFERENT_DATA

LABELS = [
    "<script>",
    "a_b & 5%",
    "=1+1",
    "a/b",
    "[x]",
    "*a* _b_ `c`",
    "a|b\\",
    "[a](b)",
    "$#{~^}",
    "-1",
    "a--b",
]


@pytest.fixture
def tables(tmp_path):
    """The three files for methods' scores by seed. In place of a score, a status."""

    def tables(scores, split="test", summary=None, **config):
        runs = [
            {"method": label, "seed": seed, "status": score if isinstance(score, str) else "finished"}
            | {f"{split}/local": None if isinstance(score, str) else score, "training/bytes_up": 1234567.0}
            for label, by_seed in scores.items()
            for seed, score in enumerate(by_seed)
        ]
        defaults = {"metric": "val/local", "columns": [f"{split}/local"], "baseline": None, "methods": scores}
        results = pa.Table.from_pylist(runs)
        write_study_tables(
            SweepResult(tmp_path, "finished", {}, summary or {}, defaults | config, pa.table({}), results)
        )
        return {kind: Path(tmp_path, f"table.{kind}").read_text("utf-8") for kind in ("md", "tex", "csv")}

    return tables


def records(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_statistics_are_scipys(tables, seeds):
    base, ours = np.random.default_rng(seeds).random((2, seeds))
    first, second = records(tables({"ours": ours, "base": base}, baseline="base")["csv"])
    interval = stats.ttest_rel(ours, base).confidence_interval(0.95)
    names = ["test/local mean", "test/local std", "difference", "difference low", "difference high"]
    assert [float(first[name]) for name in names] == pytest.approx(
        [ours.mean(), stats.tstd(ours), (ours - base).mean(), *interval]
    )
    assert (first["finished"], second["difference"]) == (str(seeds), "")


def test_pairs_are_matched_by_seed():
    assert paired_interval({1: 3.0, 2: 5.0, 3: 9.0}, {2: 4.0, 1: 2.0, 4: 0.0}) == (1, 1, 1)
    assert paired_interval({1: 3.0, 2: 5.0}, {2: 4.0, 3: 2.0}) is None


def test_runs_that_went_wrong_are_counted_beside_the_rest(tables):
    scores = {"a": [0.5, 0.6, 0.7], "b": [0.4, "diverged", 0.7], "c": ["failed", "diverged", 0.2]}
    files = tables(scores | {"d": ["failed"] * 3})
    assert files["md"].splitlines()[:6] == [
        "| Method | Local | Seeds | Local vs a |",
        "|:--|--:|--:|--:|",
        "| a | 60.0 ± 10.0 | 3 | - |",
        "| b | 55.0 ± 21.2 | 2, 1 diverged | -5.0 [-68.5, +58.5] |",
        "| c | 20.0 | 1, 1 failed, 1 diverged | - |",
        "| d | - | 0, 3 failed | - |",
    ]
    assert r"b & 55.0 $\pm$ 21.2 & 2, 1 diverged & $-$5.0 {[}$-$68.5, +58.5{]} \\" in files["tex"]
    counts = [[row[status] for status in ("finished", "diverged", "failed")] for row in records(files["csv"])]
    assert counts == [list("300"), list("210"), list("111"), list("003")]


def test_the_default_columns_say_when_they_are_not_test_scores(tables):
    def headings(split):
        return tables({"a": [0.5]}, split, columns=[], metric="val/average")["md"].splitlines()[0]

    assert headings("test") == "| Method | Average | Local | Global | Worst | Seeds | Average vs a |"
    assert headings("val").startswith("| Method | Average (val) | Local (val) |")


def test_only_shares_are_percentages(tables):
    lines = tables({"a": [0.5]}, columns=["test/local", "training/bytes_up"])["md"].splitlines()
    assert (lines[0], lines[2]) == (
        "| Method | Local | Bytes up | Seeds | Local vs a |",
        "| a | 50.0 | 1.2 MB | 1 | - |",
    )


def test_a_study_of_release_1_on_different_data_has_no_interval(tables):
    files = tables({"a": [0.5, 0.6], "b": [0.7, 0.9]}, summary={"notices": [DIFFERENT_DATA]})
    assert files["md"].splitlines()[3] == "| b | 80.0 ± 14.1 | 2 | - |"
    assert records(files["csv"])[1]["difference low"] == ""


def test_cautions_stay_text_and_many_are_counted(tables):
    cautions = ["=a_b: 5% <b>\x1b\nof it", *(f"Number {number}." for number in range(20)), DIFFERENT_DATA]
    files = tables({"a": [0.5]}, summary={"cautions": cautions})
    assert files["md"].split("\n\n")[2:4] == [
        f"**Caution:** {DIFFERENT_DATA}",
        r"**Caution:** =a_b: 5% \<b\> of it",
    ]
    assert r"\textbf{Caution:} =a\_b: 5\% \textless{}b\textgreater{} of it} \\" in files["tex"]
    assert all("13 more cautions are in summary.json." in text for text in files.values())
    assert records(tables({"a": [0.5]}, summary={"cautions": cautions[:1]})["csv"])[0]["cautions"][:2] == "'="


def test_labels_stay_text(tables):
    files = tables({label: [0.5, 0.6] for label in LABELS})

    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(files["md"])
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    texts = ["".join(part.content for part in cell) for cell in cells]
    assert (texts[3], texts[4:-1:4]) == ("Local vs <script>", LABELS)

    as_text = [f"'{label}" if label[0] in "=-" else label for label in LABELS]
    assert [row["method"] for row in records(files["csv"])] == as_text

    assert [line.partition(" & 55")[0] for line in files["tex"].splitlines()[5:-2]] == [
        *(r"\textless{}script\textgreater{}", r"a\_b \& 5\%", "=1+1", "a/b", "{[}x{]}"),
        *(
            r"{*}a{*} \_b\_ \textasciigrave{}c\textasciigrave{}",
            r"a\textbar{}b\textbackslash{}",
            "{[}a{]}(b)",
        ),
        *(r"\$\#\{\textasciitilde{}\textasciicircum{}\}", "-1", "a-{}-b"),
    ]

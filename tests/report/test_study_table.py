import csv
import io
import shutil
import subprocess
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

    def tables(scores, split="test", summary=None, name="local", **config):
        runs = [
            {"method": label, "seed": seed, "status": score if isinstance(score, str) else "finished"}
            | {f"{split}/{name}": None if isinstance(score, str) else score, "training/bytes_up": 1234567.0}
            for label, by_seed in scores.items()
            for seed, score in enumerate(by_seed)
        ]
        defaults = {
            "metric": "val/local",
            "columns": [f"{split}/{name}"],
            "baseline": None,
            "methods": scores,
        }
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

    assert headings("test") == "| Method | Average | Local | Global | Worst | Seeds |"
    assert headings("val").startswith("| Method | Average (val) | Local (val) |")


def test_only_shares_are_percentages(tables):
    lines = tables({"a": [0.5]}, columns=["test/local", "training/bytes_up"])["md"].splitlines()
    assert (lines[0], lines[2]) == (
        "| Method | Local | Bytes up | Seeds |",
        "| a | 50.0 | 1.2 MB | 1 |",
    )


def test_a_study_of_release_1_on_different_data_has_no_interval(tables):
    files = tables({"a": [0.5, 0.6], "b": [0.7, 0.9]}, summary={"notices": [DIFFERENT_DATA]})
    assert files["md"].splitlines()[3] == "| b | 80.0 ± 14.1 | 2 |"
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

    assert [line.partition(" & 55")[0] for line in files["tex"].splitlines()[11:-2]] == [
        *(r"\textless{}script\textgreater{}", r"a\_b \& 5\%", "=1+1", "a/b", "{[}x{]}"),
        *(
            r"{*}a{*} \_b\_ \textasciigrave{}c\textasciigrave{}",
            r"a\textbar{}b\textbackslash{}",
            "{[}a{]}(b)",
        ),
        *(r"\$\#\{\textasciitilde{}\textasciicircum{}\}", "-1", "a-{}-b"),
    ]


def test_the_test_sample_widens_an_interval_by_welchs_rule():
    ours, theirs = {1: 0.80, 2: 0.83, 3: 0.81}, {1: 0.79, 2: 0.80, 3: 0.80}
    seeds, test = stats.tvar([0.01, 0.03, 0.01]) / 3, 0.02**2
    freedom = (seeds + test) ** 2 / (seeds**2 / 2 + test**2 / 19)
    expected = stats.t.interval(0.95, freedom, 0.05 / 3, np.sqrt(seeds + test))
    assert paired_interval(ours, theirs, 0.02)[1:] == pytest.approx(expected)
    assert paired_interval(ours, theirs, 0.003) == paired_interval(ours, theirs)


def bold(latex):
    return [line.partition(" &")[0] for line in latex.splitlines() if r"& \textbf" in line]


def test_the_best_entries_are_bold_unless_a_seed_is_missing(tables):
    scores = {"a": [0.5, 0.6], "b": [0.7, 0.7], "c": [0.7001, 0.7], "lucky": [0.9, "diverged"]}
    assert bold(tables(scores)["tex"]) == ["b", "c"]
    assert bold(tables(scores, name="loss")["tex"]) == ["a"]
    assert bold(tables(scores, split="log")["tex"]) == bold(tables({"a": [0.5]})["tex"]) == []


def test_a_column_has_one_precision(tables):
    lines = tables({"a": [0.5, 0.52], "b": [12.0, 14.0], "c": [0.0312, 0.0312]}, name="loss")[
        "md"
    ].splitlines()
    assert [line.split(" | ")[1] for line in lines[2:5]] == [
        "0.5100 ± 0.0141",
        "13.0000 ± 1.4142",
        "0.0312 ± 0.0000",
    ]


def test_a_label_is_mathematics_only_if_its_latex_is_given(tables):
    options = {"caption": "50% of a_b.", "label": "tab:one", "latex": {"mu": r"$\mu^2$"}}
    latex = tables({"mu": [0.5, 0.6], "$x$": [0.4, 0.6], "α ≤ 1": [0.1, 0.2]}, table=options)["tex"]
    for text in (r"Local vs {$\mu^2$}", r"{$\mu^2$} & ", r"\$x\$ & ", r"$\alpha$ $\leq$ 1 & "):
        assert text in latex
    assert (
        r"\caption{50\% of a\_b. Local test score (\%). Mean $\pm$ standard deviation over 2 seeds" in latex
    )
    assert r"\label{tab:one}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="it needs pdfLaTeX")
@pytest.mark.parametrize(
    "place", ["%s", r"\begin{table*}\caption{Mine}%s\end{table*}", r"\resizebox{\linewidth}{!}{%s}"]
)
def test_the_table_compiles_in_two_columns(tables, tmp_path, place):
    labels = [*LABELS, "αβγδεζηθικλμνξπρστυφχψω", "ΓΔΘΛΞΠΣΥΦΨΩ 10⁻³ x₁ ≥∞"]
    tables({label: [0.5, 0.6] for label in labels}, summary={"cautions": ["a_b & 5% … more"]})
    body = place % r"\input{table.tex}"
    head = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(rf"{head}\begin{{document}}Text.\par\noindent {body}\end{{document}}")
    command = "pdflatex", "-halt-on-error", "paper.tex"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout

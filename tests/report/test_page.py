import base64
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import rayfl
from rayfl.cli import app
from rayfl.report.contents import contents_of
from rayfl.report.figures import Plot, legend, panel, remove_stale, save, styled
from rayfl.report.loading import open_folder
from rayfl.report.study_table import study_tables
from tests.report.support import BASE, METHODS, Page, copy_of, plots_of, runs_of, tables_of
from tests.support import contents, small

pytestmark = pytest.mark.slow


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, ["report", *map(str, arguments)])


def read(folder):
    return Page(Path(folder, "report.html").read_text(encoding="utf-8"))


def texts_in(uri):
    image = ElementTree.fromstring(base64.b64decode(uri.removeprefix("data:image/svg+xml;base64,")))
    return [element.text for element in image.findall(".//{*}text")]


def test_a_studys_page_is_whole_and_labels_stay_text(study, report, monkeypatch):
    monkeypatch.setattr("rayfl.report.page.styled", lambda *_: styled())  # for speed
    before = contents(study.path)
    assert report(study.path, "--out", "apart").exit_code == 0
    assert contents(study.path) == before
    page = read("apart")

    assert not {"script", "iframe", "object"} & {tag for tag, _ in page.tags}
    files = {path.as_posix().removeprefix("apart/") for path in Path("apart/figures").iterdir()}
    assert {link for link in page.values("href") if not link.startswith(("#", "data:"))} == files
    assert all(Path("apart", file).read_bytes().startswith(b"%PDF") for file in files)
    figures = [attributes["id"] for tag, attributes in page.tags if tag == "figure"]
    images = dict(zip(figures, map(texts_in, page.values("src")), strict=True))
    assert set(METHODS) - set(images["local_vs_global"]) == {"doomed"}
    assert set(METHODS) <= set(images["worst_tenth"])  # a method without scores keeps an empty row

    text = "|".join(filter(None, page.texts))
    for row in study_tables(study)[0].rows:
        assert "|".join(row) in text
    assert "doomed|seeds 1, 2|diverged|client" in text
    assert "_hidden: 2 of 6 trials diverged." in text


def test_the_manual_lists_every_figure(study_plots, diagnosed):
    manual = (Path(rayfl.__file__).parents[1] / "docs" / "reports.md").read_text(encoding="utf-8")
    names = {*study_plots, *plots_of(diagnosed), "local_vs_global_close", "central_curves"}
    names |= {"scores_by_setting", "sensitivity_KEY", "logged_curves", "logged_NAME"}  # tested apart
    names |= {"accuracy_vs_uploads", "accuracy_vs_time", "accuracy_vs_epsilon"}  # in test_costs.py
    general = {re.sub("^(heat_map_).*", r"\1KEY-KEY", re.sub("^(parameter_).*", r"\1KEY", n)) for n in names}
    assert general == set(re.findall(r"^\| `([\w-]+)` \|", manual, re.MULTILINE))


def test_a_sweep_writes_its_page_even_with_no_winner(tmp_path):
    methods = {"a": {"space": {"train.lr": {"grid": [1e30]}}}}
    sweep = {"experiment": BASE | {"report": True}, "methods": methods}
    with pytest.raises(rayfl.RunError):
        rayfl.sweep(sweep, tmp_path, quiet=True)
    assert "1 diverged" in read(tmp_path).texts
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["parameter_train.lr.pdf"]
    assert b"/Type3" not in (tmp_path / "figures" / "parameter_train.lr.pdf").read_bytes()


def test_a_diverged_run_is_rebuilt_and_compared_without_the_users_code(study, report, tmp_path):
    first, second = (
        copy_of(run, tmp_path / n).path for run, n in zip(runs_of(study, "doomed"), "ab", strict=True)
    )
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    for config in (first / "config.yaml", first / "checkpoints" / "config.yaml"):
        config.write_text(config.read_text().replace("name: fedavg", f"name: '{tmp_path}/own.py:Mine'"))

    assert str(first / "report.html") in report("a", first).output  # one folder, named twice
    assert open_folder(first).summary["error"] in read(first).texts
    assert report(first, second).exit_code == 0
    (folder,) = Path("runs").iterdir()
    assert {"Mine", "fedavg", "1 diverged"} <= set(read(folder).texts)
    assert report(second, first, "--out", folder).exit_code == 0
    assert not Path("ran").exists()


def test_bad_input_is_refused_and_nothing_is_lost(study, report, tmp_path):
    run, broken, edited = (copy_of(runs_of(study, "doomed")[0], tmp_path / name).path for name in "abc")
    (broken / "rounds.parquet").write_text("not Parquet")
    (edited / "config.yaml").write_text("algorithm: fedavg")
    shutil.rmtree(edited / "checkpoints")  # where its settings have a copy
    Path("mine").mkdir()
    Path("mine/report.html").write_text("my own")
    before = contents(tmp_path)
    for arguments, message in (
        ([run, "absent"], "absent is not a folder"),
        (["mine"], "it has no summary.json"),
        ([broken], "rounds.parquet cannot be read"),
        ([run, edited], "config.yaml are damaged or missing"),
        ([run, study.path, "--out", run], "holds a run or a sweep"),
        ([run, "--out", "mine"], "is not a page of rayfl's"),
        ([run, "--out", "mine/report.html"], "cannot write to"),
    ):
        outcome = report(*arguments)
        assert (outcome.exit_code, message in outcome.output) == (2, True), outcome.output
    assert contents(tmp_path) == before
    assert not Path("runs").exists()


def test_an_unfinished_study_shows_what_it_has(study, tmp_path):
    path = copy_of(study, tmp_path / "study").path
    (path / "summary.json").write_text(json.dumps(study.summary | {"status": "interrupted", "notices": []}))
    shutil.rmtree(path / runs_of(study, "$x$")[0].path.relative_to(study.path))
    assert contents_of([open_folder(path)]).notices == [
        "This study has not finished. The page shows what it has stored so far.",
        "The figures lack 1 run whose folder is gone.",
    ]
    assert "masks" in plots_of(open_folder(path))
    for name in ("results.parquet", "trials.parquet"):
        (path / name).unlink()
    assert not plots_of(open_folder(path))
    assert [row["Seeds"] for row in tables_of(open_folder(path))["Mean ±"]] == ["0"] * len(METHODS)


def test_a_run_keeps_the_methods_that_ended_before_it_diverged(run, tmp_path):
    personalize = [{"name": "lp", "epochs": 1}, {"name": "ft", "lr": 1e30}]
    with pytest.raises(rayfl.DivergenceError):
        run(small(BASE, {"eval.target": 0.01}, personalize=personalize), tmp_path)
    result = rayfl.load(tmp_path)
    assert [axes.get_title() for axes in plots_of(result)["personalization_gains"].figure.axes] == ["lp"]
    (row,) = tables_of(result)["What the"]
    assert row["Rounds to target"] == "1"
    assert row["Sent up"] == f"{result.summary['training']['bytes_up'] / 1000:.1f} kB"


@pytest.mark.filterwarnings("error")
def test_any_label_can_be_drawn_and_only_stale_figures_are_removed(tmp_path):
    with styled():
        figure, _ = panel()
        legend(figure, [(label, {}) for label in ("联邦", "a\x07\nb", r"$\frac{$", "long " * 50)])
        texts = texts_in(save(Plot("old", "", "", figure), tmp_path))
    assert {"联邦", "a b", r"$\frac{$"} <= set(texts)
    assert max(map(len, texts)) == 50
    shutil.copy(tmp_path / "old.pdf", tmp_path / "kept.pdf")
    remove_stale(tmp_path, {"old"})
    assert (tmp_path / "old.pdf").exists()
    remove_stale(tmp_path, set())
    assert [path.name for path in tmp_path.iterdir()] == ["kept.pdf"]

import io

import matplotlib
import pytest

import rayfl
from tests.report.support import METHODS, Page


def test_a_result_shows_itself_with_its_labels_as_text(study, diagnosed):
    page = Page(study._repr_html_())
    assert set(METHODS) <= set(page.texts)
    assert "script" not in dict(page.tags)
    assert f"{100 * diagnosed.results['ft']['test']['local']:.1f}" in Page(diagnosed._repr_html_()).texts


def test_tables_are_frames(study, diagnosed):
    scores = diagnosed.frame().set_index(["method", "split"])
    assert scores.loc[("ft", "val"), "global"] == diagnosed.results["ft"]["val"]["global"]
    assert len(diagnosed.frame("epochs")) == len(diagnosed.table("epochs")) > 0
    assert diagnosed.frame("mixing").empty
    assert study.frame()["method"].tolist() == list(METHODS)
    assert len(study.frame("trials")) == len(study.trials)


def test_a_row_leads_to_its_run(study):
    for row in study.results.to_pylist():
        assert study.run(row["method"], seed=row["seed"]).path == study.path / row["folder"]
    assert study.run("=1+1").config["seed"] == 1
    assert study.run("_hidden", trial=2).status == "diverged"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, study: run.table("matirx"), "Did you mean 'matrix'"),
        (lambda run, study: run.frame("../rounds"), "no table"),
        (lambda run, study: study.frame("trails"), "Did you mean 'trials'"),
        (lambda run, study: run.figure("accuracy_curve"), "Did you mean 'accuracy_curves'"),
        (lambda run, study: run.figures("poster"), "no size 'poster'"),
        (lambda run, study: study.run("domed"), "no method 'domed'"),
        (lambda run, study: study.run("=1+1", seed=9), "no seed 9. The choices are: 1, 2"),
        (lambda run, study: study.run("=1+1", "iid"), "no setting 'iid'"),
    ],
)
def test_an_unknown_name_is_an_error(study, diagnosed, call, message):
    with pytest.raises(rayfl.InputError, match=message):
        call(diagnosed, study)


def test_figures_fit_a_papers_columns_and_keep_their_style(diagnosed):
    before = dict(matplotlib.rcParams)
    figures = diagnosed.figures("column")
    assert {figure.get_figwidth() for figure in figures.values()} == {3.3, 6.8}
    figure, file = figures["accuracy_curves"], io.BytesIO()
    figure.axes[0].set_xlim(0, 100)
    figure.savefig(file, format="pdf")
    assert {text.get_fontsize() for text in figure.axes[0].get_xticklabels()} == {7.5}
    assert b"/Type3" not in file.getvalue()
    assert dict(matplotlib.rcParams) == before

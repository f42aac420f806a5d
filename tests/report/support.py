"""Small folders, and ways to read a page and its figures."""

import inspect
import shutil
from html.parser import HTMLParser

import rayfl
from rayfl.report.canvas import Canvas
from rayfl.report.contents import contents_of
from rayfl.report.figures import styled
from rayfl.report.loading import load_report_data, open_folder
from tests.support import MLP, SMALL

# For so small a model the loop engine is quicker, since it need not try the model first.
BASE = SMALL | MLP | {"rounds": 4, "eval": {"every": 1}, "engine": {"name": "loop", "cohort_size": 7}}
METHODS = {
    "<script>": {},
    "a_b & 5%": {"set": {"personalize": {"name": "ft", "epochs": 2, "lr": 0.1}}},
    "=1+1": {"set": {"algorithm": "fedper"}},
    "$x$": {"set": {"algorithm": {"name": "fedpews", "warmup_rounds": 2}}},
    "_hidden": {
        "set": {"train.momentum": 0.5},
        "space": {"train.lr": {"grid": [0.1, 1e30, 0.01]}, "train.flooding": {"grid": [0.1, None]}},
    },
    "doomed": {"set": {"train.lr": 1e30}},
}


def copy_of(stored, path):
    return open_folder(shutil.copytree(stored.path, path))


def runs_of(study, label):
    return [rayfl.load(study.path / r["folder"]) for r in study.results.to_pylist() if r["method"] == label]


def drawn(drawing, *folders):
    """The plots that a plot function yields for these folders."""
    with styled():
        takes_canvas = "canvas" in inspect.signature(drawing).parameters
        return list(drawing(load_report_data(folders), *([Canvas()] if takes_canvas else [])))


def plots_of(*folders):
    with styled():
        return {plot.name: plot for section in contents_of(folders).sections for plot in section.plots}


def lines(axes, label):
    return [line for line in axes.lines if line.get_label() == label]


def points(axes, label):
    return [tuple(point) for line in lines(axes, label) for point in line.get_xydata().tolist()]


def legend_of(plot):
    return [text.get_text() for text in plot.figure.legends[0].get_texts()]


def tables_of(*folders):
    """By the first words of the title: the rows, each as a dict by heading."""
    sections = contents_of(folders).sections
    return {
        " ".join(table.title.split()[:2]): [dict(zip(table.headings, row, strict=True)) for row in table.rows]
        for section in sections
        for table in (*section.tables, *section.folded)
    }


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]

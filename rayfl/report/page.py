"""report.html, one page that needs no other file and no network; and its figures as figures/NAME.pdf."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from rayfl.report.canvas import remove_stale, save, styled
from rayfl.report.contents import Contents, contents_of
from rayfl.report.gathering import Stored, kind_of
from rayfl.storage.files import write_text
from rayfl.storage.folder import RunFolder

MARK = '<meta name="generator" content="rayfl">'


def write_report(result: Stored) -> None:
    write_page(contents_of([result]), result.path, truetype=kind_of(result) != "run")


def write_page(contents: Contents, out: Path, truetype: bool = True) -> Path:
    figures = out / "figures"
    with styled(truetype):
        drawn = [[(plot, save(plot, figures)) for plot in section.plots] for section in contents.sections]
    sections = [(s, plots) for s, plots in zip(contents.sections, drawn, strict=True) if s.tables or plots]
    templates = Environment(
        loader=PackageLoader("rayfl.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    colours = {one.label: one.look.colour for one in contents.findings.stages}
    colours |= {one.label: one.look.colour for one in contents.findings.methods}
    page = templates.get_template("page.html").render(page=contents, sections=sections, colours=colours)
    write_text(path := RunFolder(out).report, page)
    remove_stale(figures, {plot.name for plots in drawn for plot, _ in plots})
    return path


def remove_report(folder: Path) -> None:
    RunFolder(folder).report.unlink(missing_ok=True)
    remove_stale(folder / "figures", set())

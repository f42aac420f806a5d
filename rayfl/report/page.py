"""report.html, one page that needs no other file and no network; and its figures as figures/NAME.pdf."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from rayfl.report.contents import Contents, contents_of
from rayfl.report.figures import remove_stale, save, styled
from rayfl.report.loading import RunOrSweep, kind_of
from rayfl.storage.files import write_text
from rayfl.storage.folder import RunFolder

MARK = '<meta name="generator" content="rayfl">'


def write_report(result: RunOrSweep) -> None:
    write_page(contents_of([result]), result.path, truetype=kind_of(result) != "run")


def write_page(contents: Contents, out: Path, truetype: bool = True, size: str = "page") -> Path:
    figures = out / "figures"
    with styled(truetype, size):
        sections = []
        for section in contents.sections:
            plots = [(plot, save(plot, figures)) for plot in section.plots]
            if section.tables or plots:
                sections.append((section, plots))
    path = RunFolder(out).report
    write_text(path, render("page.html", page=contents, sections=sections))
    remove_stale(figures, {plot.name for _, plots in sections for plot, _ in plots})
    return path


def render(template: str, **values: object) -> str:
    templates = Environment(
        loader=PackageLoader("rayfl.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(**values)


def remove_report(folder: Path) -> None:
    RunFolder(folder).report.unlink(missing_ok=True)
    remove_stale(folder / "figures", set())

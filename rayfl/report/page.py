"""report.html: one page that needs no other file and no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from rayfl.experiment.folder import RunFolder
from rayfl.experiment.result import Result
from rayfl.experiment.yaml_files import dump_yaml
from rayfl.report.plots import run_plots
from rayfl.report.table import COLUMNS, result_table
from rayfl.simulation.storage import write_text


def write_report(result: Result) -> None:
    templates = Environment(
        loader=PackageLoader("rayfl.report", "."), autoescape=True, undefined=StrictUndefined
    )
    splits = [split for split in ("test", "val") if any(split in r for r in result.results.values())]
    page = templates.get_template("run.html").render(
        name=result.path.name,
        summary=result.summary,
        config=result.config,
        config_text=dump_yaml(result.config),
        tables=[result_table(result.results, split) for split in splits],
        columns=COLUMNS.values(),
        plots=run_plots(result),
    )
    write_text(RunFolder(result.path).report, page)

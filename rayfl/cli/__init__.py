"""The `rayfl` command. Each command imports what it needs when it runs, so that help comes at once."""

import atexit
import gc
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Annotated

import typer

from rayfl.core.errors import InputError, RunError

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

QUICKSTART = Path(__file__).with_name("quickstart.yaml")
_OWN_PROCESS = object()  # marks a command that no other program has called as a function

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the file, such as train.lr=0.1."),
]
ExperimentFile = Annotated[Path, typer.Argument(metavar="EXPERIMENT.yaml", help="The experiment file.")]
SweepFile = Annotated[Path, typer.Argument(metavar="SWEEP.yaml", help="The sweep file.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder to write, or to resume. Default: a new one under runs/."),
]


def _interrupt_once(*_: object) -> None:
    """A scheduler may send SIGTERM several times, and the later ones must not cut the checkpoint short."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def _print(*lines: str, stderr: bool = False) -> None:
    from rayfl.report.console import PlainConsole

    PlainConsole(stderr=stderr).out(*lines, sep="\n")


@contextmanager
def exit_status() -> Iterator[None]:
    """2 for bad input, 1 for a failed run, 130 for an interrupted one."""
    signal.signal(signal.SIGTERM, _interrupt_once)
    try:
        yield
    except (InputError, RunError) as error:
        _print(f"Error: {error}", stderr=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interrupt:
        _print(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]), stderr=True)
        raise typer.Exit(130) from None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Imports make many objects that never become garbage, so the collector need not look at them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rayfl {installed_version('rayfl')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate personalized federated learning on Ray.

    \b
    Examples:
      rayfl demo
      rayfl run experiment.yaml train.lr=0.1 --out runs/first
      rayfl study sweep.yaml
      rayfl export runs/first --out model.pt2
    """


@app.command()
def demo(context: typer.Context, overrides: Overrides = None, out: Out = None) -> None:
    """Compare FedAvg, fine-tuning and LP-FT, with no download.

    \b
    Example:
      rayfl demo algorithm=fedprox rounds=50
    """
    run(context, QUICKSTART, overrides, out)


@app.command()
def run(
    context: typer.Context, experiment: ExperimentFile, overrides: Overrides = None, out: Out = None
) -> None:
    """Train, personalize and report.

    \b
    Example:
      rayfl run examples/quickstart.yaml algorithm=fedprox algorithm.mu=0.1 --out runs/prox
    """
    with exit_status():
        with _without_garbage_collection():
            from rayfl.config.overrides import parse_overrides
            from rayfl.distributed.forked_workers import fork_server_now
            from rayfl.launch import run as run_experiment
            from rayfl.simulation.process import keep_freed_memory

        if context.obj is _OWN_PROCESS:
            fork_server_now()
        keep_freed_memory()
        run_experiment(experiment, out, overrides=parse_overrides(overrides or []))


@app.command()
def tune(sweep: SweepFile, overrides: Overrides = None, out: Out = None) -> None:
    """Search each method's settings on validation data, with Ray Tune.

    \b
    Example:
      rayfl tune tuning/learning_rate.yaml trials=20 rounds=200 --out runs/lr
    """
    with exit_status():
        from rayfl.config.overrides import parse_overrides
        from rayfl.tune import commands

        commands.sweep(sweep, out, overrides=parse_overrides(overrides or []))


@app.command()
def study(sweep: SweepFile, overrides: Overrides = None, out: Out = None) -> None:
    """Search, run each method's winner on fresh seeds, and write the table.

    \b
    Example:
      rayfl study tuning/pft_methods.yaml 'seeds=[1,2,3,4,5]' --out runs/pft
    """
    with exit_status():
        from rayfl.config.overrides import parse_overrides
        from rayfl.tune import commands

        commands.study(sweep, out, overrides=parse_overrides(overrides or []))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, sweeps or studies.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where to write. Default: the folder itself or, for several, a new one under runs/.",
        ),
    ] = None,
    size: Annotated[
        str, typer.Option(metavar="page|column", help="Figures for the page, or for a column of a paper.")
    ] = "page",
) -> None:
    """Rebuild a folder's report from its stored files, or compare several folders.

    \b
    Example:
      rayfl report runs/avg runs/prox --out runs/avg-vs-prox
    """
    with exit_status():
        with _without_garbage_collection():
            from rayfl.launch import new_folder
            from rayfl.report import command

        _print(f"{'Report':<10}{command.report(folders, out, new_folder, size)}")


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run.")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="NAME.pt2 for a whole program; NAME.pt or NAME.safetensors for a state dict; "
            "a folder for the adapter of a Hugging Face model.",
        ),
    ],
    overrides: Overrides = None,
    client: Annotated[str | None, typer.Option(metavar="ID", help="Default: the global model.")] = None,
    method: Annotated[
        str | None, typer.Option(metavar="LABEL", help="Default, for a client: the last.")
    ] = None,
    shared: Annotated[
        bool,
        typer.Option("--shared", help="Only the weights that all clients share. It needs no code or data."),
    ] = False,
    stored_code: Annotated[
        bool, typer.Option("--stored-code", help="Run the folder's copy of your code, and not today's files.")
    ] = False,
) -> None:
    """Write a model that plain PyTorch loads, or an adapter that peft loads.

    \b
    Example:
      rayfl export runs/prox --client 3 --method lp_ft --out client3.pt2
    """
    with exit_status():
        from rayfl.cli import exporting
        from rayfl.config.overrides import parse_overrides

        changes = parse_overrides(overrides or [])
        _print(*exporting.export(folder, out, client, method, changes, stored_code, shared))


@app.command()
def inspect(
    experiment: ExperimentFile,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the run would be written.")] = Path("runs"),
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the clients' labels, as PNG, PDF or SVG.")
    ] = None,
    split: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each client's row numbers, as JSON.")
    ] = None,
) -> None:
    """Show the federation and the resource plan, without training.

    \b
    Example:
      rayfl inspect examples/quickstart.yaml data.partition.alpha=0.5 --plot labels.png
    """
    with exit_status():
        from rayfl.cli import inspection
        from rayfl.config.overrides import parse_overrides

        inspection.inspect(experiment, parse_overrides(overrides or []), out, plot, split)


@app.command()
def check(
    experiment: ExperimentFile,
    overrides: Overrides = None,
    reduces_to: Annotated[
        str | None,
        typer.Option(metavar="METHOD", help="An algorithm or personalizer that yours should equal."),
    ] = None,
    when: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A setting under which it should. May recur."),
    ] = None,
) -> None:
    """Try your own method or model for faults that give a wrong number and no error.

    \b
    Example:
      rayfl check experiment.yaml --reduces-to fedavg --when algorithm.mu=0
    """
    with exit_status():
        from rayfl.checking import command
        from rayfl.config.overrides import parse_overrides

        command.check(experiment, parse_overrides(overrides or []), reduces_to, parse_overrides(when or []))


@app.command("list")
def list_components(
    wanted: Annotated[str | None, typer.Argument(metavar="[KIND or NAME]", help="Default: all.")] = None,
) -> None:
    """List the algorithms, personalizers, sources, partitions, shifts and models, with their options.

    \b
    Examples:
      rayfl list algorithms
      rayfl list fedpews
    """
    with exit_status():
        from rayfl.cli.listing import listing
        from rayfl.report.terminal import Display

        Display(quiet=False).entries(listing(wanted))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for what the user's code and Ray print
    atexit.register(gc.freeze)  # or Python would look through all of its objects before it ends
    app(prog_name="rayfl", obj=_OWN_PROCESS)

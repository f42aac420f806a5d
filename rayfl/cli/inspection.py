"""`rayfl inspect`: the federation and the resource plan, without training."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from rayfl.config.reading import ExperimentLike, read_experiment
from rayfl.config.schema import Runtime
from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.core.machine import free_disk, usable_cpus, usable_memory
from rayfl.core.notices import announcements_to
from rayfl.data.building import split_as_text
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.evaluation.tables import labels_table
from rayfl.launch import finds_gpu
from rayfl.report.console import PlainConsole
from rayfl.report.figures import save_image, styled
from rayfl.report.plots.label_map import label_map
from rayfl.report.table import ResultTable, short
from rayfl.report.terminal import Display
from rayfl.runner.backends import needs_of
from rayfl.runner.footprint import Footprint, measured_state_bytes, require_room
from rayfl.runner.preparation import Prepared, prepare
from rayfl.runner.resources import memory_of_node, plan_resources
from rayfl.simulation.devices import gpu_count
from rayfl.storage.files import DiskFullError, write_text

_COLUMNS, _ROWS = 60, 20  # the most clients and classes in the terminal's plot
_STEPS = (0, 0.1, 0.25, 0.5)  # a share above each of these takes the next shade


def inspect(
    experiment: ExperimentLike,
    overrides: Mapping[str, Any],
    out: Path,
    plot: Path | None = None,
    split: Path | None = None,
) -> None:
    """A run that would be refused for lack of room is refused here too, after all else is shown."""
    display = Display(quiet=False)
    if split and os.path.lexists(split):
        raise InputError(f"{split} exists. Remove it, or choose another --split.")
    with failures_as_run_errors(), announcements_to(display.notice):
        prepared = prepare(read_experiment(experiment, overrides), finds_gpu=finds_gpu)
        footprint = Footprint.of(prepared, measured_state_bytes(prepared.job))
    federation = prepared.job.federation
    if plot:
        if not federation.classes:
            raise InputError("--plot draws the clients' classes, and this task has none")
        with styled(truetype=True):
            save_image(label_map(labels_table(federation), list(federation.classes))[0], plot)
    if split:
        _write_split(prepared, split)

    display.introduce(prepared)
    for notice in prepared.notices:
        display.notice(notice)
    display.table(_sizes(federation))
    if federation.classes:
        display.line("Skew", _skew(federation))
        for name, shades in _label_plot(federation):
            display.line(name, shades)
    if plot:
        display.line("Plot", plot)
    if split:
        display.line("Split", split)
    display.line("", "")
    for topic, text in _plan(prepared, footprint, out):
        display.line(topic, text)
    require_room(prepared, out, footprint)


def _write_split(prepared: Prepared, path: Path) -> None:
    with failures_as_run_errors():
        text = split_as_text(prepared.experiment.data, prepared.experiment.task.label_kind)
    try:
        write_text(path, text)
    except DiskFullError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _sizes(federation: Federation) -> ResultTable:
    columns = {f"{split} samples": rows.sizes() for split, rows in federation.splits.items()}
    if federation.classes:
        columns["classes"] = np.bincount(_pairs(federation)[0], minlength=federation.clients)
    rows = [
        [name, *(f"{value:,.0f}" for value in np.quantile(values, (0, 0.1, 0.5, 0.9, 1)))]
        for name, values in columns.items()
    ]
    return ResultTable("A client's data", ["", "Least", "10%", "Median", "90%", "Most"], rows)


def _pairs(federation: Federation) -> tuple[Array, Array, Array]:
    """A client, a class that it trains on, and that class's share of its samples."""
    clients, classes, counts = federation.class_counts()
    return clients, classes, counts / federation.train.sizes(clients)


def _skew(federation: Federation) -> str:
    clients, classes, shares = _pairs(federation)
    labels = federation.y[federation.train.numbers]
    excess = (shares - (np.bincount(labels) / len(labels))[classes]).clip(min=0)
    distance = excess.sum() / len(np.unique(clients))
    return f"{distance:.2f}, from 0 to 1: the mean total variation between a client's labels and everyone's"


def _label_plot(federation: Federation) -> Iterator[tuple[str, str]]:
    clients, classes, shares = _pairs(federation)
    drawn = np.unique(clients)
    drawn = drawn[np.linspace(0, len(drawn) - 1, min(len(drawn), _COLUMNS), dtype=int)]
    grid, is_drawn = np.zeros((len(federation.classes), len(drawn))), np.isin(clients, drawn)
    grid[classes[is_drawn], np.searchsorted(drawn, clients[is_drawn])] = shares[is_drawn]
    shades = " ░▒▓█" if PlainConsole().encoding.startswith("utf") else " .:*#"
    key = "  ".join(f"{shade} over {step:.0%}" for shade, step in zip(shades[1:], _STEPS, strict=True))
    yield "Labels", f"a row is a class, and a column one of {len(drawn)} clients:  {key}"
    for name, row in zip(federation.classes[:_ROWS], np.searchsorted(_STEPS, grid), strict=False):
        yield f"  {short(name, 7)}", "".join(shades[step] * min(_COLUMNS // len(drawn), 4) for step in row)
    if len(federation.classes) > _ROWS:
        yield "", f"and {len(federation.classes) - _ROWS} more classes; --plot FILE.png draws them all"


def _plan(prepared: Prepared, footprint: Footprint, out: Path) -> Iterator[tuple[str, str]]:
    runtime, needs = prepared.experiment.runtime, needs_of(prepared, footprint)
    nodes = _nodes(runtime)
    cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
    memory = sum(map(memory_of_node, nodes))
    where = "this machine" if len(nodes) == 1 else f"{len(nodes)} nodes"
    yield "Supply", f"{where}: {cpus:g} CPUs, {gpus:g} GPUs, {decimal(int(memory))} of memory"
    if runtime.backend == "local":
        actors, each, on_gpu = (
            1,
            footprint.training,
            gpus and needs.can_use_gpu and runtime.gpus_per_actor != 0,
        )
        yield "Runs on", "this process"
    else:
        plan = plan_resources(runtime, needs, nodes)
        actors, each, on_gpu = plan.actors, footprint.actor, plan.gpus
        fastest = needs.fastest(len(nodes))
        best = f", and {fastest} should be the fastest" if fastest < needs.useful else ""
        yield "Runs on", f"Ray: a driver actor and {plan}; the run can keep {needs.useful} busy{best}"
    total = footprint.data + footprint.driver + actors * each
    yield (
        "Memory",
        f"about {decimal(total)}: the data {decimal(footprint.data)}, the driver "
        f"{decimal(footprint.driver)}, and {actors} x {decimal(each)} to train",
    )
    if on_gpu:
        yield "GPU", f"about {decimal(footprint.training)} for each actor, and the data if there is room"
    spills = ", partly on disk" if footprint.states > runtime.state_memory else ""
    kept = f"{decimal(footprint.state)} for a client, {decimal(footprint.states)} in all{spills}"
    yield "States", kept if footprint.state else "clients keep none"
    yield "Disk", f"about {decimal(footprint.disk)} of checkpoints; {out} has {decimal(free_disk(out))} free"


def _nodes(runtime: Runtime) -> list[dict[str, float]]:
    """No Ray is started just to be asked."""
    if not runtime.joins_a_cluster:
        return [{"CPU": usable_cpus(), "GPU": gpu_count(), "memory": usable_memory()}]
    from rayfl.distributed.connection import connected
    from rayfl.distributed.nodes import check_nodes, node_supplies

    with connected(runtime.address):
        check_nodes()
        return node_supplies()

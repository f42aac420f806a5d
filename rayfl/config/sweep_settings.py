"""A sweep's `settings`. The sweep runs as if each method in each setting were a method of its own."""

from pathlib import Path
from typing import Any

from rayfl.config.messages import explained
from rayfl.config.overrides import dotted
from rayfl.config.sweep_schema import Cell, Sweep, SweepMethod, given_keys
from rayfl.config.trial_experiments import trial_experiment
from rayfl.core.errors import InputError
from rayfl.core.options import Component


def with_a_method_for_each_cell(sweep: Sweep) -> Sweep:
    """Setting by setting, so that trials which follow each other mostly have the same data."""
    if not sweep.settings:
        return sweep
    methods: dict[str, SweepMethod] = {}
    cells: dict[str, Cell] = {}
    for setting, written in sweep.settings.items():
        changes = dotted(written)
        lacking = {label: _lacking_options(sweep, Cell(label, setting), changes) for label in sweep.methods}
        lacked_by_all = set(changes).intersection(*lacking.values())  # a mistake, which each trial reports
        for label, method in sweep.methods.items():
            cell = Cell(label, setting, tuple(key for key in lacking[label] if key not in lacked_by_all))
            if str(cell) in cells:
                raise InputError(
                    f"settings: two pairs of a method and a setting read {str(cell)!r}; rename one"
                )
            own = {key: value for key, value in changes.items() if key not in cell.lacking}
            space = {key: values for key, values in method.space.items() if key not in given_keys(own)}
            methods[str(cell)] = method.model_copy(update={"set": own | dotted(method.set), "space": space})
            cells[str(cell)] = cell
    return sweep.with_cells(methods, cells)


def _lacking_options(sweep: Sweep, cell: Cell, changes: dict[str, Any]) -> list[str]:
    """The setting's keys that are options of another algorithm or personalizer than the method's."""
    own = dotted(sweep.methods[cell.method].set)
    if both := sorted(given_keys(changes) & given_keys(own)):
        raise InputError(
            f"both the setting {cell.setting} and the method {cell.method} set {both[0]}; keep one"
        )
    options = [
        key for key in changes if _is_option(key) and key.partition(".")[0] not in sweep.space_of(cell.method)
    ]
    if not options:
        return []
    others = {key: value for key, value in changes.items() if key not in options}
    with explained(f"method {cell}: "):
        experiment = trial_experiment(sweep.experiment, others | own, Path.cwd(), sweep.defaults)
    parts: dict[str, tuple[Component, ...]] = {
        "algorithm": (experiment.algorithm,),
        "personalize": experiment.personalize,
    }
    return [
        key
        for key in options
        if not any(key.split(".")[1] in type(part).model_fields for part in parts[key.partition(".")[0]])
    ]


def _is_option(key: str) -> bool:
    section, _, option = key.partition(".")
    return section in ("algorithm", "personalize") and option not in ("", "name")

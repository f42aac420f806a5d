"""What is refused before any trial starts. Nothing here writes."""

from typing import Any

from rayfl.algorithms import ALGORITHMS
from rayfl.config.identity import sweep_changes
from rayfl.config.objectives import was_wrongly_maximized
from rayfl.config.overrides import dotted
from rayfl.config.reading import read_for_folder
from rayfl.config.schema import Experiment
from rayfl.config.space import describe
from rayfl.config.sweep_reading import experiment_of
from rayfl.config.sweep_schema import Sweep
from rayfl.core.errors import InputError, indented, suggest
from rayfl.core.methods import Method
from rayfl.personalize import PERSONALIZERS
from rayfl.runner.recording import TRAINING_MEASURES
from rayfl.storage.sweep_folder import SweepFolder
from rayfl.tune.moving import with_paths_of
from rayfl.tune.planning import Planner, Trial
from rayfl.tune.searches import SEARCHES, random_points

_ROUND_KEYS = (
    *("train", "clients_per_round", "participation", "sampler"),
    *("privacy", "compression", "aggregation", "clock", "asynchronous"),
)
_ALSO_PERSONAL = ("train.batch_size", "train.max_grad_norm")


def check_folder(folder: SweepFolder, sweep: Sweep, experiment: Experiment) -> None:
    if folder.is_unused():
        return
    summary = folder.read_summary_to_resume()
    if not folder.config.exists():
        return  # it died while creating the folder
    stored = with_paths_of(folder.read_config(), sweep.to_dict())
    before, _ = read_for_folder(stored["experiment"], None, summary.changed_defaults)
    if corrects_mode(stored, sweep):
        stored["mode"] = sweep.mode
    if changes := sweep_changes(stored, before, sweep, experiment):
        raise InputError(f"{folder.path} holds a different sweep:{indented(changes)}\nChoose another --out.")


def corrects_mode(stored: dict[str, Any], sweep: Sweep) -> bool:
    return (stored["mode"], sweep.mode) == ("max", "min") and was_wrongly_maximized(sweep.metric)


def check_trials(sweep: Sweep, planner: Planner, is_study: bool) -> list[Trial]:
    """The trials of a random search, if every method's can be prepared, be scored and be told apart."""
    if sweep.scheduler and planner.base.runtime.backend == "local":
        raise InputError("scheduler: asha runs on Ray Tune, so runtime.backend must be ray")
    if sweep.scheduler and not planner.base.eval.every:
        raise InputError("scheduler: asha judges trials as they train, so eval.every cannot be 0")
    next(SEARCHES[sweep.search]({}, 1, 0))  # its library may be missing
    if sweep.repartition and planner.base.data.redraw is not None:
        raise InputError(
            "repartition sets data.redraw for each seed. Remove data.redraw from the experiment."
        )
    firsts, planned = [], []
    for label in sweep.methods:
        points = random_points(sweep.space_of(label), sweep.trials_of(label), planner.base.seed)
        seed = sweep.seeds[0] if is_study and not sweep.space_of(label) else None
        trials = [planner.trial(label, point, seed) for point in points]
        own = [_experiment(sweep, trial) for trial in trials]
        _check_label(sweep, label, own[0])
        _check_keys(sweep, label, trials, own)
        firsts.append(trials[0])
        planned += trials
    _check_columns(sweep, firsts)
    _check_settings_differ(sweep, planned)
    fixed = [trial.experiment.data.why_clients_are_fixed for trial in firsts if trial.experiment]
    if sweep.repartition and all(fixed):
        raise InputError(f"repartition: no other clients can be drawn, since {fixed[0]}. Remove it.")
    return planned


def _check_settings_differ(sweep: Sweep, trials: list[Trial]) -> None:
    folders: dict[str | None, list[str]] = {}
    for trial in trials:
        folders.setdefault(sweep.cell(trial.label).setting, []).append(trial.name)
    seen: dict[tuple[str, ...], str | None] = {}
    for setting, names in folders.items():
        if (other := seen.setdefault(tuple(names), setting)) != setting:
            raise InputError(
                f"settings: {other} and {setting} make the same experiments. Change or remove one."
            )


def _experiment(sweep: Sweep, trial: Trial) -> Experiment:
    if trial.experiment:
        return trial.experiment
    error, hint = trial.error or "", ""
    for key in sweep.space.keys() & trial.point.keys():
        is_ignored = f"has no option {key.rpartition('.')[2]!r}" in error or f"cannot set {key}:" in error
        if is_ignored and len(sweep.methods) > 1:
            hint = f"\nIf only some methods have {key}, search it in their own `space`."
    values = f" with {describe(trial.point)}" if trial.point else ""
    raise InputError(f"method {trial.label}{values}: {error}{hint}")


def _check_label(sweep: Sweep, label: str, experiment: Experiment) -> None:
    """Refuse a label that names a method which it does not run, as in `fedprox: {}`."""
    chosen = {
        key.removesuffix(".name") for key in (*dotted(sweep.methods[label].set), *sweep.space_of(label))
    }
    used, label = (experiment.algorithm, *experiment.personalize), sweep.cell(label).method
    if chosen & {"algorithm", "personalize"} or any(label in (one.name, one.title) for one in used):
        return
    for key, table in (("algorithm", ALGORITHMS), ("personalize", PERSONALIZERS)):
        if label in table.entries:
            raise InputError(
                f"method {label} would run {' + '.join(one.title for one in used)}, since a label sets "
                f"nothing. Give it `set: {{{key}: {label}}}`, or another label."
            )


def _check_keys(sweep: Sweep, label: str, trials: list[Trial], experiments: list[Experiment]) -> None:
    for key in sweep.space_of(label):
        reasons = [_unused_reason(key, experiment) for experiment in experiments]
        if all(reasons):
            raise InputError(f"method {label} ignores {key}, since {reasons[0]}. Take it out of the search.")
    seen: dict[str, Trial] = {}
    for trial in trials:
        if (other := seen.setdefault(trial.name, trial)) is not trial:
            raise InputError(
                f"method {label}: {describe(other.point)} and {describe(trial.point)} make the same "
                "experiment. Either the values mean the same, or another key replaces this one."
            )


def _unused_reason(key: str, experiment: Experiment) -> str | None:
    """A phase of length zero reads none of its settings. Only a built-in method's phases are known."""
    section, *parts = key.split(".")
    algorithm = experiment.algorithm
    if (
        not experiment.rounds
        and section in _ROUND_KEYS
        and not (experiment.personalize and key in _ALSO_PERSONAL)
    ):
        return "rounds is 0"
    method: Method
    if section == "algorithm" and parts and algorithm.name in ALGORITHMS.entries:
        method, option = algorithm, parts[0]
        if not experiment.rounds and not algorithm.has_hook("prepare"):
            return "rounds is 0"
    elif section == "personalize" and parts and experiment.personalize[0].name in PERSONALIZERS.entries:
        method, option = experiment.personalize[0], parts[-1]
        if option != "epochs" and not experiment.personalize[0].epochs:
            return "personalize.epochs is 0"
    else:
        return None
    if reason := method.unused_reason(option, experiment.rounds):
        return reason
    length = f"{option.partition('_')[0]}_epochs"  # as lp_epochs is for lp_lr
    if option != length and getattr(method, length, None) == 0:
        return f"{section}.{length} is 0"
    return None


def _check_columns(sweep: Sweep, trials: list[Trial]) -> None:
    known = {f"training/{name}" for name in TRAINING_MEASURES}
    for trial in trials:
        experiment = experiment_of(sweep, trial.label, trial.point)
        splits = list(trial.splits)
        if experiment.new_clients:
            splits += [f"new/{split}" for split in trial.splits]
        known |= {f"{split}/{name}" for split in splits for name in experiment.metrics}
        if trial.has_central:
            known |= {"test/central", *(f"test/central_{name}" for name in experiment.task.metrics[1:])}
    for column in sweep.columns:
        if column not in known and not column.startswith("log/"):  # a method may log a name in any round
            raise InputError(f"columns: the experiment measures no {column!r}. {suggest(column, known)}")

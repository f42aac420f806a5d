"""Takes a sweep of several settings apart into one sweep for each, and joins several studies into one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayfl.config.sweep_schema import given_keys
from rayfl.core.errors import InputError
from rayfl.runner.sweep_result import SweepResult

_NO_PART_OF_A_SETTING = ("runtime", "report", "algorithm", "personalize")


def by_setting(sweep: SweepResult) -> dict[str, SweepResult]:
    """A sweep without settings is its own only one, with an empty label."""
    settings = sweep.config.get("settings")
    return {label: _in_setting(sweep, label) for label in settings} if settings else {"": sweep}


def _in_setting(sweep: SweepResult, label: str) -> SweepResult:
    config, fixed = sweep.config, given_keys(sweep.config["settings"][label])

    def searched(space: dict[str, Any]) -> dict[str, Any]:
        return {key: values for key, values in space.items() if key not in fixed}

    def rows(table: pa.Table) -> pa.Table:
        return table.filter(pc.equal(table["setting"], label)) if len(table) else table

    methods = {
        name: method | {"space": searched(method["space"])} for name, method in config["methods"].items()
    }
    return replace(
        sweep,
        best=sweep.best.get(label, {}),
        config=config | {"settings": {}, "space": searched(config["space"]), "methods": methods},
        trials=rows(sweep.trials),
        results=rows(sweep.results),
    )


def flattened(changes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key. A component's name stands under the component's own key."""
    for name, value in changes.items():
        key = prefix if name == "name" else f"{prefix}.{name}".lstrip(".")
        if isinstance(value, Mapping):
            yield from flattened(value, key)
        else:
            yield key, value


def joined(studies: Mapping[str, SweepResult]) -> SweepResult:
    """Studies by name, as the settings of one. Other methods on the same experiment share a setting."""
    if len({study.config["metric"] for study in studies.values()}) > 1 and not _first_columns(studies):
        raise InputError(
            "the studies have different metrics. Give one of them `columns`, for the table to show."
        )
    settings: dict[str, dict[str, Any]] = {}
    rows: dict[str, list[dict[str, Any]]] = {}
    for name, study in studies.items():
        for label, part in by_setting(study).items():
            changes = study.config["settings"][label] if label else {}
            common = {k: v for k, v in study.config["experiment"].items() if k not in _NO_PART_OF_A_SETTING}
            keys = dict(flattened(common)) | dict(flattened(changes))
            if study.config.get("repartition"):
                keys["repartition"] = True
            own = [
                row | {"folder": row.get("folder") and str(study.path / row["folder"])}
                for row in part.results.to_pylist()
            ]
            sharing = (
                other
                for other in settings
                if settings[other] == keys
                and not any(row["method"] in part.config["methods"] for row in rows[other])
            )
            setting = next(sharing, f"{label} ({name})" if label in settings else label or name)
            settings[setting] = keys
            rows.setdefault(setting, []).extend(own)
    return _as_one_study(studies, settings, rows)


def _first_columns(studies: Mapping[str, SweepResult]) -> list[str]:
    return next((study.config["columns"] for study in studies.values() if study.config["columns"]), [])


def _as_one_study(
    studies: Mapping[str, SweepResult],
    settings: dict[str, dict[str, Any]],
    rows: dict[str, list[dict[str, Any]]],
) -> SweepResult:
    first, *_ = every = list(studies.values())
    results = [row | {"setting": setting} for setting, own in rows.items() for row in own]
    names = dict.fromkeys(name for row in results for name in row)
    latex = {
        k: v for study in reversed(every) for k, v in study.config.get("table", {}).get("latex", {}).items()
    }
    config = first.config | {
        "methods": {label: {"set": {}, "space": {}} for study in every for label in study.config["methods"]},
        "space": {},
        "settings": settings if len(settings) > 1 else {},
        "seeds": list(dict.fromkeys(seed for study in every for seed in study.config["seeds"])),
        "columns": _first_columns(studies),
        "table": first.config.get("table", {}) | {"latex": latex},
    }
    summary = first.summary | {
        kind: list(dict.fromkeys(text for study in every for text in study.summary[kind]))
        for kind in ("notices", "cautions")
    }
    table = pa.table({name: [row.get(name) for row in results] for name in names})
    return replace(first, best={}, summary=summary, config=config, trials=pa.table({}), results=table)

"""Proposes a method's trials, a wave at a time.

A wave depends only on the seed and on the scores of earlier waves, never on which trial ends first. So
a search picks the same trials on any cluster, and a resumed one retraces its steps.
"""

from collections.abc import Generator
from itertools import count, islice
from typing import Any

import numpy as np

from rayfl.config.space import Point, Range, Space, grid_size, space_size
from rayfl.core.errors import InputError
from rayfl.core.randomness import generator, seed_of

# Yields waves, and is sent their scores: higher is better, and None for a trial that gave none.
Search = Generator[list[Point], list[float | None], None]

_WAVE = 4
_ATTEMPTS = 1000  # to find a point that is new


def random_points(space: Space, trials: int, seed: int) -> list[Point]:
    """The grid's points in turn, with the other keys drawn. None is repeated, so there may be fewer.

    A draw depends on its key and the trial's number, so methods that search a key try the same values.
    """
    grids = {key: values.grid for key, values in space.items() if values.grid}
    size, shape = grid_size(space), [len(values) for values in grids.values()]
    cells = sorted(generator(seed, "grid").choice(size, min(trials, size), replace=False))
    grid = [
        {key: grids[key][i] for key, i in zip(grids, np.unravel_index(cell, shape), strict=True)}
        for cell in cells
    ]
    points: dict[str, Point] = {}
    for number in range(int(min(trials, space_size(space)))):
        candidates = (
            {key: values.draw(generator(seed, key, number, attempt)) for key, values in space.items()}
            | grid[number % len(grid)]
            for attempt in count()
        )
        for point in islice(candidates, _ATTEMPTS):
            if repr(point) not in points:
                points[repr(point)] = point
                break
    return list(points.values())


def random_search(space: Space, trials: int, seed: int) -> Search:
    yield random_points(space, trials, seed)


def optuna_search(space: Space, trials: int, seed: int) -> Search:
    """A random first wave, then Optuna's TPE sampler. It takes a grid as a choice."""
    try:
        import optuna
    except ImportError as error:
        raise InputError(
            "search: optuna is not installed. In rayfl's folder: pip install '.[optuna]'"
        ) from error
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=_WAVE, seed=seed_of(seed) % 2**32, constant_liar=True
    )
    study, tried = optuna.create_study(direction="maximize", sampler=sampler), list[Point]()
    spare = random_points(space, trials, seed)
    while len(tried) < len(spare):
        asked = []
        for _ in range(min(_WAVE, len(spare) - len(tried))):
            trial = study.ask()
            if (point := {key: _suggest(trial, key, values) for key, values in space.items()}) in tried:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
                point = next(point for point in spare if point not in tried)
                study.enqueue_trial(
                    {k: v.values.index(point[k]) if v.values else point[k] for k, v in space.items()}
                )
                trial = study.ask()
                for key, values in space.items():
                    _suggest(trial, key, values)
            asked.append(trial)
            tried.append(point)
        scores = yield tried[-len(asked) :]
        for trial, score in zip(asked, scores, strict=True):
            study.tell(trial, score, optuna.trial.TrialState.PRUNED if score is None else None)


def _suggest(trial: Any, key: str, values: Range) -> Any:
    if values.values:  # by position, since Optuna takes only plain values
        return values.values[trial.suggest_categorical(key, range(len(values.values)))]
    if values.randint:
        return trial.suggest_int(key, values.randint[0], values.randint[1] - 1)
    assert values.ends
    return values.rounded(trial.suggest_float(key, *values.ends, log=bool(values.loguniform)))


SEARCHES = {"random": random_search, "optuna": optuna_search}

"""Early stopping. Every decision follows from the log of the rounds, so a resumed run decides the same."""

import math
from collections.abc import Iterator, Sequence

from rayfl.config.schema import Experiment
from rayfl.core.notices import Caution
from rayfl.runner.round_log import NEXT_DIVERGED
from rayfl.storage.checkpoints import Log


class BestRound:
    """Without `early_stopping`, no round is best, and the run never stops."""

    def __init__(self, experiment: Experiment) -> None:
        self._rule, self._rounds, self._every = (
            experiment.early_stopping,
            experiment.rounds,
            experiment.eval.every,
        )
        self._warmup = experiment.algorithm.warmup(experiment.rounds) if self._rule else 0

    def so_far(self, log: Log) -> int | None:
        """Among the regular evaluations. A last round between two of them would not count in a longer run."""
        return self._best(log, self._regular(log))

    def has_stopped(self, log: Log) -> bool:
        if log and NEXT_DIVERGED in log[-1]:
            return True
        if not (self._rule and self._rule.patience and (best := self.so_far(log))):
            return False
        return len(log) - best >= self._rule.patience * self._every

    def at_the_end(self, log: Log) -> int | None:
        if self._rule is None:
            return None
        return self._best(log, [*self._regular(log), len(log)] if log else []) or len(log)

    def notices(self, log: Log) -> Iterator[str]:
        if self._rule is None:
            return
        metric, best = self._rule.metric, self.at_the_end(log)
        if not best or metric not in log[best - 1]:
            yield Caution(f"early_stopping: no evaluation gave a {metric}, so the last round is kept.")
        elif NEXT_DIVERGED in log[-1]:
            yield Caution(
                "Training diverged after the round that is kept. A lower train.lr may score better."
            )
            yield f"Round {len(log) + 1} diverged. Round {best} had the best {metric}, and is kept."
        elif len(log) < self._rounds:
            yield f"Stopped after round {len(log)}. Round {best} had the best {metric}, and is kept."
        else:
            yield f"Round {best} of {len(log)} had the best {metric}, and is kept."

    def _regular(self, log: Log) -> range:
        if self._rule is None:
            return range(0)
        return range((self._warmup // self._every + 1) * self._every, len(log) + 1, self._every)

    def _best(self, log: Log, rounds: Sequence[int]) -> int | None:
        """The first of equals."""
        if self._rule is None:
            return None
        sign = 1 if self._rule.mode == "max" else -1
        scores = {round: sign * log[round - 1].get(self._rule.metric, math.nan) for round in rounds}
        return max(
            (round for round in scores if not math.isnan(scores[round])), key=scores.__getitem__, default=None
        )

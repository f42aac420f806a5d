"""Local and global scores after every epoch of personalization, which show where it begins to overfit."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayfl.data.federation import Federation
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic, Subject
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.records import ScoreColumns, stack_rows


class Epochs(Diagnostic):
    """Every metric, epoch by epoch. A method that fits several times counts the epochs of all its fits."""

    needs_epoch_weights = True

    def measure(self, subject: Subject) -> ScoreColumns:
        if not subject.epoch_weights:
            return {}
        return stack_rows([subject.scores(weights) for weights in (subject.start, *subject.epoch_weights)])

    def table(
        self, columns: ScoreColumns, scores: dict[str, Scores], federation: Federation
    ) -> pa.Table | None:
        if not columns:
            return None
        rows = []
        for split, final in scores.items():
            outputs = final.outputs
            needs_outputs = outputs and outputs.task.metrics[0] in outputs.pooled(final.counted)
            for epoch in range(columns[f"{split}/own"].shape[1]):
                then = {part: columns[f"{split}/{part}"][:, epoch] for part in ("own", "loss", "cross")}
                # A client with nothing to train on has its final model all along.
                filled = {part: np.where(np.isnan(v), getattr(final, part), v) for part, v in then.items()}
                at = replace(final, own=filled["own"], loss=filled["loss"], cross=filled["cross"])
                metrics = replace(at, further={}, task_metrics=final.task_metrics[:1], outputs=None).metrics()
                if needs_outputs:
                    metrics.pop("pooled", None)  # the epochs' outputs are not kept
                rows.append({"split": split, "epoch": epoch, **metrics})
        return pa.Table.from_pylist(rows) if rows else None

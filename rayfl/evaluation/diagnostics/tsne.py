"""A t-SNE map of a few clients' features."""

import numpy as np
import pyarrow as pa
from pydantic import PositiveInt

from rayfl.data.federation import Federation
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic, Subject
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.records import ScoreColumns


class Tsne(Diagnostic):
    """Two coordinates for each of the first `samples` held-out samples of the first `clients` clients."""

    needs = "classes"
    clients: PositiveInt = 10
    samples: PositiveInt = 60

    def measure(self, subject: Subject) -> ScoreColumns:
        if subject.place >= self.clients or not subject.splits:
            return {}
        (_, features), y = subject.outputs(subject.splits[-1])
        return {
            "features": features[: self.samples].cpu().numpy(),
            "labels": y[: self.samples].cpu().float().numpy(),
        }

    def table(
        self, columns: ScoreColumns, scores: dict[str, Scores], federation: Federation
    ) -> pa.Table | None:
        from sklearn.manifold import TSNE  # a slow import

        if not columns:
            return None
        present = np.isfinite(columns["features"]).all(axis=2)
        features = columns["features"][present]
        if len(features) < 4 or features.shape[1] < 2 or not np.ptp(features, axis=0).any():
            return None
        points = TSNE(perplexity=min(30, len(features) / 3), random_state=0).fit_transform(features)
        labels = np.array(federation.classes)[columns["labels"][present].astype(int)]
        return pa.table(
            {
                "client": federation.names[np.nonzero(present)[0]],
                "label": labels,
                "x": points[:, 0],
                "y": points[:, 1],
            }
        )

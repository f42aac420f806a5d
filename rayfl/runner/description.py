"""What it takes to feed a run's model and to read its output, as plain data."""

from typing import Any

from rayfl.models.tasks import Regression
from rayfl.runner.preparation import Prepared
from rayfl.storage.files import FORMAT


def describe_model(prepared: Prepared, label: str, client: str | None) -> dict[str, Any]:
    job, model = prepared.job, prepared.experiment.to_dict()["model"]
    federation, task = job.federation, job.network.task
    described = {"format": FORMAT, "method": label, "client": client, "model": model}
    if federation.answers is not None:
        return described
    described["input_shape"] = list(federation.x.shape[1:])
    if federation.scale is not None and federation.offset is not None:
        described |= {
            "scale": federation.scale.ravel().tolist(),
            "offset": federation.offset.ravel().tolist(),
        }
    if isinstance(task, Regression):
        described["target"] = task.scaling
    described |= federation.encoding or {}
    if federation.classes:
        described["classes"] = federation.classes
    return described

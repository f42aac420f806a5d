"""What it takes to feed a run's model and to read its output, as plain data."""

from typing import Any

from rayfl.data.federation import Federation
from rayfl.models.foundation.encoder import TextEncoder
from rayfl.models.input_adapter import Argument, Binding, InputAdapter
from rayfl.runner.preparation import Prepared
from rayfl.storage.files import FORMAT

_MEANINGS = {
    "lengths": "the number of real positions in {}",
    "mask": "true or 1 at the real positions of {}",
    "padding": "true at the padding of {}",
}
PADDINGS = {
    "batch": "pad with zeros to any length",
    "by_length": "do not pad: give each call sequences of one length",
    "longest": "pad with zeros to {} positions",
}


def describe_model(prepared: Prepared, label: str, client: str | None) -> dict[str, Any]:
    job, model = prepared.job, prepared.experiment.to_dict()["model"]
    federation, module = job.federation, job.network.module
    described = {"format": FORMAT, "method": label, "client": client, "model": model}
    if federation.answers is not None:
        return described
    if isinstance(module, InputAdapter):
        described |= _arguments(module.binding)
    elif isinstance(module, TextEncoder):
        described["input_shape"] = [2, None]
        described |= {"max_length": module.tokens.most_tokens, "pooling": module.pooling}
    else:
        described["input_shape"] = list(federation.x.shape[1:])
    if federation.packing and not federation.packing.step and _takes_whole_rows(described):
        described["parts"] = [
            {"name": part.name, "shape": part.shape, "start": part.start} for part in federation.packing.parts
        ]
    if federation.scale is not None and federation.offset is not None:
        described |= {
            "scale": federation.scale.ravel().tolist(),
            "offset": federation.offset.ravel().tolist(),
        }
    described |= job.network.task.describe_output() | _encoding(federation, client)
    if federation.classes:
        described["classes"] = federation.classes
    if federation.label_names:
        described["labels"] = federation.label_names
    return described


def _takes_whole_rows(described: dict[str, Any]) -> bool:
    return [one["name"] for one in described.get("inputs", ())] in ([], ["x"])


def _arguments(binding: Binding) -> dict[str, Any]:
    described: dict[str, Any] = {"inputs": list(map(_argument, binding.arguments))}
    if binding.container:
        described["inputs_in_one"] = binding.container
    if binding.packing:
        described["padding"] = PADDINGS[binding.padding].format(binding.positions)
    return described


def _argument(argument: Argument) -> dict[str, Any]:
    part = argument.part
    shape = [*part.shape] if part.length_at is None else [None, *part.shape]
    described = {"name": part.name, "keyword": argument.keyword}
    described["dtype"] = str(argument.dtype).removeprefix("torch.")
    if argument.role == "values":
        return described | {"shape": shape} | ({"standardized": False} if argument.scaling else {})
    return described | {
        "name": argument.keyword,
        "shape": [] if argument.role == "lengths" else shape[:1],
        "meaning": _MEANINGS[argument.role].format(part.name),
    }


def _encoding(federation: Federation, client: str | None) -> dict[str, Any]:
    encoding, scaling, names = federation.encoding or {}, federation.client_scaling, federation.names.tolist()
    if scaling is None:
        return encoding
    if client is not None:
        return {"features": scaling.of(names.index(client), encoding["features"])}
    by_client = {name: scaling.of(index, encoding["features"]) for index, name in enumerate(names)}
    return encoding | {"features_by_client": by_client}

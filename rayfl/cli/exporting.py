"""`rayfl export`: a run's model, in a form that needs no rayfl."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.core.tensors import copied
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.foundation.peft_format import write_adapter
from rayfl.models.foundation.weighting import Weigher
from rayfl.models.tasks import Regression
from rayfl.runner.restoring import Restored, restore_model
from rayfl.storage.files import FORMAT, writing
from rayfl.storage.folder import RunFolder

_SUFFIXES = (".pt2", ".pt", ".pth", ".safetensors")


def export(
    run: Path, out: Path, client: str | None, method: str | None, overrides: Mapping[str, Any]
) -> list[str]:
    """Lines for the user. Nothing that exists is replaced."""
    folder, notes = RunFolder(run), out.with_name(out.name + ".json")
    folder.read_summary()
    is_adapter = folder.read_config()["model"]["name"] == "hf"
    if is_adapter == (out.suffix.lower() in _SUFFIXES):
        wanted = "name a folder, for the adapter" if is_adapter else f"end in {', '.join(_SUFFIXES)}"
        raise InputError(f"--out must {wanted}, and {out} does not")
    for path in (out, notes):
        if os.path.lexists(path):
            raise InputError(f"{path} exists. Remove it, or choose another --out.")

    with failures_as_run_errors(), writing(out.absolute().parent), _staging(out) as scratch:
        restored = restore_model(folder, client, method, overrides)
        description = json.dumps(_description(restored, client), indent=2, ensure_ascii=False) + "\n"
        if isinstance(restored.module, Adapted):
            lines = _write_adapters(restored, restored.module, scratch / out.name)
            notes = out / "rayfl.json"
            (scratch / out.name / notes.name).write_text(description, encoding="utf-8")
        else:
            lines = _write_model(restored, scratch / out.name)
            (scratch / notes.name).write_text(description, encoding="utf-8")
    whose = "the global model" if client is None else f"client {client}"
    return [f"{'Model':<10}{out}: {restored.label}, {whose}", f"{'Inputs':<10}{notes}", *lines]


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A scratch folder, whose contents move beside `out` if all goes well."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".rayfl-", dir=out.parent))
    except OSError as error:
        raise InputError(f"cannot write to {out.parent}: {error.strerror}") from error
    try:
        yield scratch
        for path in list(scratch.iterdir()):
            path.rename(out.parent / path.name)
    finally:
        shutil.rmtree(scratch)


def _write_model(restored: Restored, path: Path) -> list[str]:
    module, suffix = restored.module, path.suffix.lower()
    content = io.BytesIO()  # on a full disk, PyTorch's own writer aborts the process
    if suffix == ".pt2":
        torch.export.save(_program(module, restored), content)
        path.write_bytes(content.getbuffer())
        return [f"{'Load':<10}torch.export.load(FILE).module()"]
    if suffix == ".safetensors":
        save_file(copied(module.state_dict()), path)
        lines = [f"{'Load':<10}model.load_state_dict(safetensors.torch.load_file(FILE))"]
    else:
        torch.save(dict(module.state_dict()), content)
        path.write_bytes(content.getbuffer())
        lines = [f"{'Load':<10}model.load_state_dict(torch.load(FILE))"]
    if added := [name for name, _ in module.named_parameters() if name not in restored.prepared.tensor_names]:
        lines.append(
            f"The method has added or renamed layers, as in {added[0]}, so your class needs the same ones. "
            "A .pt2 file loads without any class."
        )
    return lines


def _program(module: nn.Module, restored: Restored) -> torch.export.ExportedProgram:
    x = torch.zeros(2, *restored.prepared.job.federation.x.shape[1:])  # so that it holds no one's sample
    try:
        return torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.export cannot trace this model ({cause}). Export its weights, as .pt."
        ) from error


def _write_adapters(restored: Restored, model: Adapted, folder: Path) -> list[str]:
    backbone = restored.prepared.experiment.to_dict()["model"]["backbone"]
    lines = [f"{'Load':<10}peft.PeftModel.from_pretrained(BACKBONE, FOLDER)"]
    share = model.weigher.options.weight if isinstance(model.weigher, Weigher) else 0
    write_adapter(model, backbone, 1 if share is None else share, folder)
    if share is None:
        write_adapter(model, backbone, 0, folder / "shared")
        lines.append(
            "peft cannot mix adapters for each input, so the folder has the local one, and shared/ the "
            "other. rayfl.load(DIR).model(CLIENT) has the mix that was scored."
        )
    return lines


def _description(restored: Restored, client: str | None) -> dict[str, Any]:
    """What it takes to feed the model and to read its output."""
    job, model = restored.prepared.job, restored.prepared.experiment.to_dict()["model"]
    federation, task = job.federation, job.network.task
    described = {"format": FORMAT, "method": restored.label, "client": client, "model": model}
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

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

from rayfl.core.errors import InputError, RunError, failures_as_run_errors
from rayfl.core.tensors import Tensors, copied
from rayfl.data.wording import short_list
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.foundation.encoder import WholeEncoder
from rayfl.models.foundation.loading import save_pretrained
from rayfl.models.foundation.peft_format import write_adapter
from rayfl.models.foundation.weighting import Weigher
from rayfl.models.programs import export_program
from rayfl.runner.description import PADDINGS, describe_model
from rayfl.runner.restoring import ModelChoiceError, Restored, finished_summary, restore_model
from rayfl.runner.result import load
from rayfl.storage.files import FORMAT, writing
from rayfl.storage.folder import RunFolder

_STATE_DICTS = (".pt", ".pth", ".safetensors")
_SUFFIXES = (".pt2", *_STATE_DICTS)


def export(
    run: Path,
    out: Path,
    client: str | None,
    method: str | None,
    overrides: Mapping[str, Any],
    stored_code: bool = False,
    shared: bool = False,
) -> list[str]:
    """Lines for the user. Nothing that exists is replaced."""
    folder, notes, suffix = RunFolder(run), out.with_name(out.name + ".json"), out.suffix.lower()
    folder.read_summary()
    model = folder.read_config()["model"]
    is_adapter = model["name"] == "hf" and model.get("train") != "whole"
    is_folder = model["name"] == "hf" and suffix not in _SUFFIXES
    is_plain_request = not (client or method or overrides or stored_code)
    if shared and not (is_plain_request and suffix in _STATE_DICTS):
        raise InputError(f"--shared takes only an --out that ends in {', '.join(_STATE_DICTS)}")
    if is_adapter == (suffix in _SUFFIXES) and not (shared or is_folder):
        wanted = "name a folder, for the adapter" if is_adapter else f"end in {', '.join(_SUFFIXES)}"
        raise InputError(f"--out must {wanted}, and {out} does not")
    for path in (out, notes):
        if os.path.lexists(path):
            raise InputError(f"{path} exists. Remove it, or choose another --out.")

    finished_summary(folder)
    if shared:
        return _export_shared_weights(folder, out, notes)
    try:
        with failures_as_run_errors():
            restored = restore_model(folder, client, method, overrides, stored_code)
    except (InputError, RunError) as error:
        if isinstance(error, ModelChoiceError) or not (is_plain_request and suffix in _STATE_DICTS):
            raise
        lines = _export_shared_weights(folder, out, notes)
        return [*lines, f"These are the stored weights, since the model cannot be built again: {error}"]

    with failures_as_run_errors(), writing(out.absolute().parent), _staging(out) as scratch:
        described = describe_model(restored.prepared, restored.label, client)
        if is_folder:
            lines = _write_folder(restored, scratch / out.name)
            notes = out / "rayfl.json"
            (scratch / out.name / notes.name).write_text(_as_json(described), encoding="utf-8")
        else:
            lines, length = _write_model(restored, scratch / out.name)
            if length:
                described["padding"] = PADDINGS["longest"].format(length)
                lines.append(f"torch.export has fixed the length, so {described['padding']}.")
            (scratch / notes.name).write_text(_as_json(described), encoding="utf-8")
    whose = "the global model" if client is None else f"client {client}"
    return [f"{'Model':<10}{out}: {restored.label}, {whose}", f"{'Inputs':<10}{notes}", *lines]


def _export_shared_weights(folder: RunFolder, out: Path, notes: Path) -> list[str]:
    """It needs neither the run's code nor its data."""
    result = load(folder.path)
    if not (weights := result.weights()):
        raise InputError(f"the clients of {folder.path} share no weights. Export one's model with --client.")
    # This is all that release 1 has stored.
    description = {"format": FORMAT, "client": None, "model": result.config["model"]}
    with failures_as_run_errors(), writing(out.absolute().parent), _staging(out) as scratch:
        if folder.model_description.exists():
            description = json.loads(folder.model_description.read_bytes())
        lines = _write_state_dict(weights, scratch / out.name)
        (scratch / notes.name).write_text(_as_json(description), encoding="utf-8")
    if "missing" not in description:
        lines.append(
            "The file has no private or frozen tensors. If the model has any, load with strict=False."
        )
    elif missing := description["missing"]:
        lines.append(
            f"The file lacks the private or frozen {short_list(missing)}, so load with strict=False."
        )
    return [f"{'Model':<10}{out}: the weights that all clients share", f"{'Inputs':<10}{notes}", *lines]


def _as_json(description: dict[str, Any]) -> str:
    return json.dumps(description, indent=2, ensure_ascii=False) + "\n"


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


def _write_model(restored: Restored, path: Path) -> tuple[list[str], int | None]:
    """Lines for the user, and the one length of sequences that the file takes, if it takes no other."""
    module = restored.module
    if path.suffix.lower() == ".pt2":
        content = io.BytesIO()  # on a full disk, PyTorch's own writer aborts the process
        job = restored.prepared.job
        program, length = export_program(module, job.network.module, job.federation.x.shape[1:])
        torch.export.save(program, content)
        path.write_bytes(content.getbuffer())
        return [f"{'Load':<10}torch.export.load(FILE).module()"], length
    lines = _write_state_dict(dict(module.state_dict()), path)
    if added := [name for name, _ in module.named_parameters() if name not in restored.prepared.tensor_names]:
        lines.append(
            f"The method has added or renamed layers, as in {added[0]}, so your class needs the same ones. "
            "A .pt2 file loads without any class."
        )
    return lines, None


def _write_state_dict(tensors: Tensors, path: Path) -> list[str]:
    if path.suffix.lower() == ".safetensors":
        save_file(copied(tensors), path)
        return [f"{'Load':<10}model.load_state_dict(safetensors.torch.load_file(FILE))"]
    content = io.BytesIO()
    torch.save(tensors, content)
    path.write_bytes(content.getbuffer())
    return [f"{'Load':<10}model.load_state_dict(torch.load(FILE))"]


def _write_folder(restored: Restored, folder: Path) -> list[str]:
    module = restored.module
    if isinstance(module, Adapted):
        return _write_adapters(restored, module, folder)
    added = [name for name, _ in module.named_parameters() if name not in restored.prepared.tensor_names]
    if added or not isinstance(module, WholeEncoder):
        raise InputError(
            f"{restored.label} has added or renamed layers, which a Hugging Face folder cannot hold. "
            "Export a .pt2 file, or use rayfl.load(DIR).model()."
        )
    save_pretrained(folder, module.backbone, module.tokens.tokenizer)
    save_file(copied(dict(module.head.state_dict())), folder / "head.safetensors")
    return [f"{'Load':<10}transformers.AutoModel.from_pretrained(FOLDER), and head.safetensors"]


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

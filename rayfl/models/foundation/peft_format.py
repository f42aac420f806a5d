"""Writes adapters as the `peft` library stores LoRA, without needing that library."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from rayfl.core.errors import InputError
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.foundation.language import LanguageModel
from rayfl.models.foundation.layers import AdaptedLinear, Mixed


def write_adapter(model: Adapted, backbone: str, share: float, folder: Path) -> None:
    """Writes the shared and the local adapter, mixed at a fixed `share`, as one adapter of twice the rank."""
    layers = {name: m for name, m in model.backbone.named_modules() if isinstance(m, AdaptedLinear)}
    inside = tuple(f"{name}." for name in model.mixed_layers())
    added = [name for name, p in model.named_parameters() if p.requires_grad and not name.startswith(inside)]
    head = getattr(model, "head", None)
    if not (head is None or isinstance(head, Mixed)):
        added.append("layers at the head")
    if added:
        raise InputError(
            f"a method has added {added[0]}, which peft cannot hold. Use rayfl.load(DIR).model()."
        )
    tensors: dict[str, Tensor] = {}
    ranks = {}
    for name, layer in layers.items():
        factors = [(weight, branch.factors()) for weight, branch in _branches(layer.adapter, share)]
        down = torch.cat([down for _, (down, _) in factors])
        up = torch.cat([weight * layer.scale * up for weight, (_, up) in factors], 1)
        tensors |= {
            f"base_model.model.{name}.lora_A.weight": down,
            f"base_model.model.{name}.lora_B.weight": up,
        }
        ranks[name] = len(down)
    rank = min(ranks.values())
    others = {name: own for name, own in ranks.items() if own != rank}
    config = {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": backbone,
        "target_modules": list(layers),
        "r": rank,
        "lora_alpha": rank,  # the scale is in B
        "rank_pattern": others,
        "alpha_pattern": others,
        "fan_in_fan_out": not all(isinstance(layer.base, nn.Linear) for layer in layers.values()),
    }
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    _save(tensors, folder / "adapter_model.safetensors")
    if head is not None:
        heads = _branches(head, share)
        mixed = {
            n: torch.stack([w * h.get_parameter(n) for w, h in heads]).sum(0) for n in ("weight", "bias")
        }
        _save(mixed, folder / "head.safetensors")


def _branches(layer: Mixed, share: float) -> list[tuple[float, Any]]:
    pairs = (1 - share, layer.shared), (share, layer.local)
    return [(weight, branch) for weight, branch in pairs if weight and branch is not None]


def _task_type(model: Adapted) -> str | None:
    if not isinstance(model, LanguageModel):
        return None
    return "SEQ_2_SEQ_LM" if model.backbone.config.is_encoder_decoder else "CAUSAL_LM"


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: t.detach().contiguous() for name, t in tensors.items()}, path, {"format": "pt"})

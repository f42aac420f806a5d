"""LoRA on a recurrent or an attention layer, for a whole cohort: that layer's rule, on changed matrices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rayfl.engine.cohort.layers import Pass
from rayfl.models.adapters import MatrixLora


def matrix_lora(
    base_rule: Callable[..., Any], layer: MatrixLora, prefix: str, run: Pass, /, *args: Any, **kwargs: Any
) -> Any:
    changed = {}
    for matrix, branches in layer.lora.items():
        name, count = f"{prefix}base.{matrix}", len(list(branches.children()))
        changes = [_product(run, f"{prefix}lora.{matrix}.{branch}") for branch in range(count)]
        if count == 2:  # of the queries and the values, with the keys between them
            changes = [torch.cat([changes[0], torch.zeros_like(changes[0]), changes[1]], 1)]
        changed[name] = run.weights[name] + layer.scale * changes[0]
    return base_rule(replace(run, weights=run.weights | changed), *args, **kwargs)


def _product(run: Pass, branch: str) -> Tensor:
    return run.weights[f"{branch}.1.weight"] @ run.weights[f"{branch}.0.weight"]

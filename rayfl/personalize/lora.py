"""LoRA: Hu et al., "Low-Rank Adaptation of Large Language Models", ICLR 2022.

Chosen weights W of the frozen body become W + (alpha / rank)·B·A, and A, B and the head train. By
default they are the query and value maps of a transformer, or else every convolutional and linear
weight of the body, a kernel counting as a matrix of outputs by inputs·k·k.
"""

from typing import Annotated

from pydantic import PositiveFloat, PositiveInt
from torch import nn

from rayfl.core.client import Client
from rayfl.core.errors import InputError, suggest
from rayfl.core.methods import Personalizer
from rayfl.core.model import Model
from rayfl.core.options import one_or_many
from rayfl.models.adapters import Lora
from rayfl.models.foundation.adapted import Adapted

_ATTENTION = ("qkv", "query", "value", "q_proj", "v_proj")


class LoraTune(Personalizer):
    """Trains low-rank changes to the body, and the head."""

    paper = "Hu et al., 2022"
    rank: PositiveInt = 8
    alpha: PositiveFloat = 8.0
    layers: Annotated[tuple[str, ...], one_or_many] = ()  # names, or their last parts

    def prepare(self, model: Model) -> None:
        if isinstance(model.module, Adapted):
            raise InputError(
                "the model hf has low-rank adapters already. To tune them, use ft in place of lora."
            )
        body = {
            name: layer
            for name, layer in model.module.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d)
            and getattr(layer, "groups", 1) == 1
            and name in model.shapes
            and f"{name}.weight" in model.layout.groups["body"]
        }

        def ending_in(*ends: str) -> list[str]:
            return [name for name in body if f".{name}".endswith(tuple(f".{end}" for end in ends))]

        for end in self.layers:
            if not ending_in(end):
                raise InputError(
                    f"lora.layers: the body has no linear or conv layer {end!r}. {suggest(end, body)}"
                )
        if not body:
            raise InputError("lora needs a linear or convolutional layer in the body. Use lp for this model.")
        chosen = ending_in(*(self.layers or _ATTENTION)) or list(body)
        for name in chosen:
            adapted = Lora(body[name], self.rank, self.alpha / self.rank, qkv=name in ending_in("qkv"))
            model.replace(name, adapted)
            model.group("lora", adapted.lora)

    def personalize(self, client: Client) -> None:
        client.fit("lora", "head")

"""LoRA: Hu et al., "Low-Rank Adaptation of Large Language Models", ICLR 2022.

Chosen weights W of the frozen body become W + (alpha / rank)·B·A, and A, B and the head train. By
default they are the query and value maps of a transformer, or else every Linear and Conv2d layer of the
body that is called on a batch of samples. A kernel counts as a matrix of outputs by inputs·k·k. The other
layers (Conv1d, Conv3d, those whose weight is computed, and those that get the tokens first) are chosen by
name, or where the body has none of the former.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import PositiveFloat, PositiveInt
from torch import nn

from rayfl.core.client import Client
from rayfl.core.errors import InputError, suggest
from rayfl.core.methods import Personalizer
from rayfl.core.model import Model
from rayfl.core.options import one_or_many
from rayfl.models.adapters import Convolution, Lora
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.size_limit import require_memory_for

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
        live = dict(model.module.named_parameters())
        in_body = {id(live[name]) for name in model.layout.groups["body"] if name in live}
        body = {
            name: layer
            for name, layer in model.module.named_modules()
            if isinstance(layer, nn.Linear | Convolution)
            and getattr(layer, "groups", 1) == 1
            and in_body.issuperset(map(id, layer.parameters()))
        }
        chosen = self._chosen(body, model)

        def adapted(name: str) -> Lora:
            return Lora(body[name], self.rank, self.alpha / self.rank, qkv=bool(_ending_in([name], "qkv")))

        require_memory_for(f"personalize.{self.title}.rank", lambda: nn.ModuleList(map(adapted, chosen)))
        for name in chosen:
            layer = adapted(name)
            model.replace(name, layer)
            model.group("lora", layer.lora)

    def _chosen(self, body: Mapping[str, nn.Module], model: Model) -> list[str]:
        if not body:
            raise InputError(
                "lora needs a Linear layer or an ungrouped Conv1d, Conv2d or Conv3d in the body. "
                "Use lp for this model."
            )
        usual = [
            name
            for name, layer in body.items()
            if isinstance(layer, nn.Linear | nn.Conv2d)
            and name in model.shapes
            and f"{name}.weight" in model.layout.roles
        ]
        if not self.layers:
            return _ending_in(usual or body, *_ATTENTION) or usual or list(body)
        named = set()
        for end in self.layers:
            found = _ending_in(usual, end) or _ending_in(body, end)
            if not found:
                raise InputError(
                    f"lora.layers: the body has no linear or conv layer {end!r}. {suggest(end, body)}"
                )
            named.update(found)
        return [name for name in body if name in named]

    def personalize(self, client: Client) -> None:
        client.fit("lora", "head")


def _ending_in(names: Iterable[str], *ends: str) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{end}" for end in ends))]

"""LoRA: Hu et al., "Low-Rank Adaptation of Large Language Models", ICLR 2022.

Chosen weights W of the frozen body become W + (alpha / rank)·B·A, and A, B and the head train. By
default they are the query and value maps of a transformer, or else every Linear and Conv2d layer of the
body that is called on a batch of samples. A kernel counts as a matrix of outputs by inputs·k·k. The other
layers (Conv1d, Conv3d, those whose weight is computed, and those that get the tokens first) are chosen by
name, or where the body has none of the former. After them come recurrent layers, of which every matrix
changes, and last embeddings. nn.MultiheadAttention is chosen by name, and its queries and values change.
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
from rayfl.models.adapters import Convolution, EmbeddingLora, Lora, MatrixLora, matrices_of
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
            if (_is_linear(layer) or matrices_of(layer)) and in_body.issuperset(map(id, layer.parameters()))
        }
        chosen = self._chosen(body, model)

        def adapted() -> nn.ModuleList:
            return nn.ModuleList(self._adapted(name, body[name]) for name in chosen)

        require_memory_for(f"personalize.{self.title}.rank", adapted)
        layers = dict(zip(chosen, adapted(), strict=True))
        model.group("lora", *(layer.get_submodule("lora") for layer in layers.values()))
        for name in reversed(chosen):  # attention's out_proj, before the attention that holds it
            model.replace(name, layers[name])

    def _adapted(self, name: str, layer: nn.Module) -> nn.Module:
        scale = self.alpha / self.rank
        if isinstance(layer, nn.Linear | Convolution):
            return Lora(layer, self.rank, scale, qkv=bool(_ending_in([name], "qkv")))
        if type(layer) is nn.Embedding:
            return EmbeddingLora(layer, self.rank, scale)
        return MatrixLora(layer, self.rank, scale)

    def _chosen(self, body: Mapping[str, nn.Module], model: Model) -> list[str]:
        if not body:
            raise InputError(
                "lora needs a Linear layer or an ungrouped Conv1d, Conv2d or Conv3d in the body, or else a "
                "recurrent layer or an embedding. Use lp for this model."
            )
        usual = [
            name
            for name, layer in body.items()
            if isinstance(layer, nn.Linear | nn.Conv2d)
            and name in model.shapes
            and f"{name}.weight" in model.layout.roles
        ]
        linear = [name for name, layer in body.items() if _is_linear(layer)]
        if not self.layers:
            recurrent = [name for name in body if isinstance(body[name], nn.RNNBase | nn.RNNCellBase)]
            return _ending_in(usual or linear, *_ATTENTION) or usual or linear or recurrent or list(body)
        named = set()
        for end in self.layers:
            found = _ending_in(usual, end) or _ending_in(linear, end) or _ending_in(body, end)
            if not found:
                raise InputError(
                    f"lora.layers: the body has no layer {end!r} that lora can change. {suggest(end, body)}"
                )
            named.update(found)
        return [name for name in body if name in named]

    def personalize(self, client: Client) -> None:
        client.fit("lora", "head")


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | Convolution) and getattr(layer, "groups", 1) == 1


def _ending_in(names: Iterable[str], *ends: str) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{end}" for end in ends))]

"""Adapters: Houlsby et al., "Parameter-Efficient Transfer Learning for NLP", ICML 2019.

A residual bottleneck follows each block of a transformer (the numbered children of `blocks` or
`layers`, that take a sequence of tokens). Any other network gets one, on the head's input. The body
is frozen, and the adapters and the head train.
"""

import re

from pydantic import PositiveInt

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer
from rayfl.core.model import Model
from rayfl.models.adapters import AdaptedBlock, Bottleneck
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.size_limit import require_memory_for

_BLOCK = re.compile(r"(.*\.)?(blocks|layers)\.\d+")


class AdapterTune(Personalizer):
    """Trains small bottleneck modules, and the head."""

    paper = "Houlsby et al., 2019"
    reduction: PositiveInt = 8  # the width of the features over that of the bottleneck

    def prepare(self, model: Model) -> None:
        if isinstance(model.module, Adapted):
            raise InputError("the model hf has adapters already. To tune them, use ft in place of adapter.")

        def adapter(features: int) -> Bottleneck:
            width = max(1, features // self.reduction)
            require_memory_for(f"personalize.{self.title}", lambda: Bottleneck(features, width))
            made = Bottleneck(features, width)
            model.group("adapters", made)
            return made

        blocks = {
            name: shape for name, shape in model.shapes.items() if _BLOCK.fullmatch(name) and len(shape) == 2
        }
        for name, (_, features) in blocks.items():
            block = model.module.get_submodule(name)
            model.replace(name, AdaptedBlock(block, adapter(features)))
        if not blocks:
            model.before_head(adapter(model.features))

    def personalize(self, client: Client) -> None:
        client.fit("adapters", "head")

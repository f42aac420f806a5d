"""Adapters: Houlsby et al., "Parameter-Efficient Transfer Learning for NLP", ICML 2019.

A residual bottleneck follows each block of a transformer (the numbered children of `blocks` or
`layers`, that take a sequence of tokens). Any other network gets one, on the head's input. The body
is frozen, and the adapters and the head train.
"""

import re
from collections import OrderedDict

from pydantic import PositiveInt
from torch import nn

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer
from rayfl.core.model import Model
from rayfl.models.adapters import Bottleneck
from rayfl.models.foundation.adapted import Adapted

_BLOCK = re.compile(r"(.*\.)?(blocks|layers)\.\d+")


class AdapterTune(Personalizer):
    """Trains small bottleneck modules, and the head."""

    paper = "Houlsby et al., 2019"
    reduction: PositiveInt = 8  # the width of the features over that of the bottleneck

    def prepare(self, model: Model) -> None:
        if isinstance(model.module, Adapted):
            raise InputError("the model hf has adapters already. To tune them, use ft in place of adapter.")

        def adapter(features: int) -> Bottleneck:
            made = Bottleneck(features, max(1, features // self.reduction))
            model.group("adapters", made)
            return made

        blocks = {
            name: shape for name, shape in model.shapes.items() if _BLOCK.fullmatch(name) and len(shape) == 2
        }
        for name, (_, features) in blocks.items():
            block = model.module.get_submodule(name)
            model.replace(name, nn.Sequential(OrderedDict(block=block, adapter=adapter(features))))
        if not blocks:
            model.before_head(adapter(model.features))

    def personalize(self, client: Client) -> None:
        client.fit("adapters", "head")

"""A text encoder under a linear head. Either all of it trains, or only its adapters and the head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rayfl.core.errors import InputError
from rayfl.models.foundation.adapted import Adapted, Representation
from rayfl.models.foundation.encoder_tokens import TextTokenizer
from rayfl.models.foundation.layers import Mix, Mixed
from rayfl.models.foundation.prompts import PADDING


class TextEncoder(nn.Module):
    """What the two ways of training share."""

    backbone: Any
    head: nn.Module
    tokens: TextTokenizer
    pooling: Representation

    def forward(self, x: Tensor) -> Tensor:
        states, is_real, _ = self.hidden(x)
        if self.pooling == "token":
            return self.head(states[:, 0].float())
        total = states.float().where(is_real[..., None], 0).sum(1)
        return self.head(total / is_real.sum(1, keepdim=True))

    def hidden(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.tokens.inputs(x)
        states = self.backbone(**inputs).last_hidden_state
        return states, inputs["attention_mask"].bool(), torch.zeros_like(inputs["input_ids"][:, 0])

    def tokenize(self, texts: str | Sequence[str], second: str | Sequence[str] | None = None) -> Tensor:
        """The model's input for texts, or for the pairs of `texts` and `second`."""
        columns = [[one] if isinstance(one, str) else list(one) for one in (texts, second) if one is not None]
        if not columns[0] or len(columns[0]) != len(columns[-1]):
            raise InputError("tokenize takes at least one text, and for pairs as many second texts")
        x, _ = self.tokens.encode(list(zip(*columns, strict=True)))
        return torch.from_numpy(x).to(self.backbone.device, torch.float32)


class WholeEncoder(TextEncoder):
    def __init__(self, backbone: Any, tokens: TextTokenizer, pooling: Representation, outputs: int) -> None:
        super().__init__()
        self.backbone, self.tokens, self.pooling = backbone, tokens, pooling
        self.head = nn.Linear(backbone.config.hidden_size, outputs)


class AdaptedEncoder(TextEncoder, Adapted):
    """Each adapter has its own head, and the logits are mixed."""

    def __init__(
        self, backbone: Any, mix: Mix, tokens: TextTokenizer, pooling: Representation, outputs: int
    ) -> None:
        super().__init__(backbone, mix)
        self.tokens, self.pooling = tokens, pooling
        self.head = Mixed(nn.Linear(backbone.config.hidden_size, outputs), mix)

    @property
    def representation(self) -> Representation:
        return self.pooling

    def forward(self, x: Tensor) -> Tensor:
        self.mix.share = self.shares(x)
        return super().forward(x)

    def identities(self, x: Tensor) -> list[bytes]:
        return [sample[:, sample[0] != PADDING].tobytes() for sample in x.long().cpu().numpy()]

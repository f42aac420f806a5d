"""A vision transformer under a linear head. Each adapter has its own head, and the logits are mixed."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayfl.models.foundation.adapted import Adapted, Representation
from rayfl.models.foundation.layers import Mix, Mixed
from rayfl.models.foundation.loading import Preprocessing
from rayfl.models.pixels import Range, gain_and_shift


class VisionModel(Adapted):
    gain: Tensor
    shift: Tensor

    def __init__(
        self, backbone: Any, mix: Mix, expected: Preprocessing, outputs: int, pixels: Range | None = (-1, 1)
    ) -> None:
        super().__init__(backbone, mix)
        self.size = expected.size
        gain, shift = gain_and_shift(pixels, expected.mean, expected.std)
        self.register_buffer("gain", gain, persistent=False)
        self.register_buffer("shift", shift, persistent=False)
        self.head = Mixed(nn.Linear(backbone.config.hidden_size, outputs), mix)
        stretches = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if stretches else {}

    @property
    def representation(self) -> Representation:
        return "token"

    def forward(self, x: Tensor) -> Tensor:
        self.mix.share = self.shares(x)
        return self.head(self.hidden(x)[0][:, 0].float())

    def hidden(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if x.shape[2:] != (self.size, self.size):
            x = functional.interpolate(x, self.size, mode="bilinear", antialias=x.shape[2] > self.size)
        pixels = x.expand(-1, self.backbone.config.num_channels, -1, -1) * self.gain + self.shift
        states = self.backbone(pixel_values=pixels.to(self.backbone.dtype), **self._options).last_hidden_state
        return (
            states,
            torch.ones_like(states[..., 0], dtype=torch.bool),
            x.new_zeros(len(x), dtype=torch.int64),
        )

    def identities(self, x: Tensor) -> list[bytes]:
        return [row.tobytes() for row in x.cpu().numpy()]

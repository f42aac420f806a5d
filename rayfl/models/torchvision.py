"""torchvision's image classifiers, under a new linear head."""

from typing import Any, Self

import torch
from pydantic import PositiveInt
from torch import nn

from rayfl.core.errors import InputError, suggest
from rayfl.core.model import Shape
from rayfl.models.architecture import Architecture, classifier
from rayfl.models.pixels import Images, Pixels, find_range, with_normalization
from rayfl.models.size_limit import require_memory

_SIDES = (32, 64, 128, 224)  # tried in turn, where a network cannot take the images as they are
_WITH_SIDE_HEADS = ("googlenet", "inception_v3")


class Torchvision(Architecture):
    """A torchvision classifier by name. It takes images with any number of channels."""

    backbone: str = "resnet18"
    pretrained: bool = True  # torchvision downloads its default weights on first use
    size: PositiveInt | None = None  # images are scaled to this side; default: only if they must be
    pixels: Pixels = "auto"

    def for_data(self, images: Images) -> tuple[Self, list[str]]:
        if self.pixels != "auto" or not self.pretrained or images.x.ndim != 4:
            return self, []
        pixels, notices = find_range(images)
        return self.model_copy(update={"pixels": pixels}), notices

    def build(self, shape: Shape, classes: int) -> nn.Module:
        self.require_image(shape)
        if self.size:
            require_memory(
                "model.size", f"{self.examples} images", 4 * self.examples * shape[0] * self.size**2
            )
        backbone, mean, std = self._load()
        _remove_heads(backbone)
        _take_channels(backbone, shape[0])
        body, features = self._fitted(backbone, shape)
        return with_normalization(classifier(body, features, classes), self.pixels, mean, std, shape[0])

    def _load(self) -> tuple[nn.Module, list[float], list[float]]:
        """The network, and the mean and deviation that it expects to be taken from pixels of 0 to 1."""
        from torchvision import models

        known = models.list_models(models)
        if self.backbone not in known:
            raise InputError(
                f"model.backbone: torchvision has no classifier {self.backbone!r}. "
                f"{suggest(self.backbone, known)}"
            )
        weights = models.get_model_weights(self.backbone).DEFAULT
        options = {"init_weights": not self.pretrained} if self.backbone in _WITH_SIDE_HEADS else {}
        try:
            backbone = models.get_model(
                self.backbone, weights=weights if self.pretrained else None, progress=False, **options
            )
        except Exception as error:
            raise InputError(
                f"model.backbone: torchvision cannot load the weights of {self.backbone}: {error}. "
                "To start from random weights, set model.pretrained: false."
            ) from error
        if getattr(backbone, "transform_input", False):  # it would take three channels to a range of ±1
            backbone.transform_input = False
            return backbone, [0.5] * 3, [0.5] * 3
        expected = weights.transforms()
        return backbone, expected.mean, expected.std

    def _fitted(self, backbone: nn.Module, shape: Shape) -> tuple[list[nn.Module], int]:
        """The layers of the body, and the number of its features."""
        larger = [side for side in _SIDES if side > min(shape[1:]) or side == _SIDES[-1]]
        for side in [self.size] if self.size else [None, getattr(backbone, "image_size", None), *larger]:
            body = [nn.Upsample(side, mode="bilinear"), backbone] if side else [backbone]
            try:
                with torch.no_grad():
                    return body, nn.Sequential(*body).eval()(torch.zeros(1, *shape)).shape[1]
            except (AssertionError, RuntimeError, ValueError) as error:
                failure = error
        raise InputError(
            f"model.size: {self.backbone} cannot take images of {side}x{side} pixels ({failure}). "
            "Set another size, or none."
        ) from failure


def _remove_heads(backbone: Any) -> None:
    for name in ("aux1", "aux2", "AuxLogits"):
        if hasattr(backbone, name):
            setattr(backbone, name, None)
            backbone.aux_logits = False
    if linear := [name for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear)]:
        backbone.set_submodule(linear[-1], nn.Identity())
    else:  # SqueezeNet classifies by a convolution, and pools afterwards
        backbone.classifier = nn.AdaptiveAvgPool2d(1)


def _take_channels(backbone: nn.Module, channels: int) -> None:
    """A grey image then gives what it would give as three equal channels."""
    first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    if channels != first.in_channels:
        merged = first.weight.detach().sum(1, keepdim=True) / channels
        first.weight, first.in_channels = nn.Parameter(merged.repeat(1, channels, 1, 1)), channels

"""Pretrained backbones from the timm library, under a new linear head."""

from typing import Any, Self

import torch
from pydantic import PositiveInt
from torch import nn

from rayfl.core.errors import InputError
from rayfl.core.model import Shape
from rayfl.models.architecture import Architecture, classifier
from rayfl.models.pixels import Images, Pixels, find_range, with_normalization
from rayfl.models.size_limit import require_memory


class Timm(Architecture):
    """A timm model by name. Its weights are downloaded from Hugging Face on first use."""

    backbone: str = "resnet18.a1_in1k"
    pretrained: bool = True
    size: PositiveInt | None = None  # images are scaled to this side on their way in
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
        try:
            import timm
        except ImportError as error:
            raise InputError(
                "model: timm is not installed. In rayfl's folder: pip install '.[timm]'"
            ) from error
        scaling = [nn.Upsample(self.size, mode="bilinear")] if self.size else []
        try:
            backbone = timm.create_model(self.backbone, self.pretrained, num_classes=0, in_chans=shape[0])
        except Exception as error:
            raise InputError(f"model.backbone: timm cannot load {self.backbone!r}: {error}") from error
        try:
            with torch.no_grad():
                features = nn.Sequential(*scaling, backbone).eval()(torch.zeros(1, *shape)).shape[1]
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"model: {self.backbone} cannot take images of shape {shape}. Set model.size. ({error})"
            ) from error
        module = classifier([*scaling, backbone], features, classes)
        expected: Any = backbone.pretrained_cfg
        return with_normalization(module, self.pixels, expected["mean"], expected["std"], shape[0])

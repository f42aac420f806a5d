"""Pretrained backbones from the timm library, under a new linear head."""

import torch
from pydantic import PositiveInt
from torch import nn

from rayfl.core.errors import InputError
from rayfl.core.model import Shape
from rayfl.models.architecture import Architecture, classifier


class Timm(Architecture):
    """A timm model by name. Its weights are downloaded from Hugging Face on first use."""

    backbone: str = "resnet18.a1_in1k"
    pretrained: bool = True
    size: PositiveInt | None = None  # images are scaled to this side on their way in

    def build(self, shape: Shape, classes: int) -> nn.Module:
        self.require_image(shape)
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
        return classifier([*scaling, backbone], features, classes)

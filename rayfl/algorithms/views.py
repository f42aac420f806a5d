"""Random views of images, for contrastive learning."""

import torch
from torch import Tensor
from torch.nn import functional


def random_view(x: Tensor, random: torch.Generator) -> Tensor:
    """A resized crop of 20% to 100% of each image, a flip, colour jitter, and at times greyscale.

    The images are already normalized, so brightness is a shift, and hue is left alone.
    """
    draws = torch.rand(10, len(x), generator=random).to(x)
    area, aspect, left, top, flip, jitter, light, contrast, colour, grey = draws
    side = (0.2 + 0.8 * area).sqrt()
    stretch = (4 / 3) ** (aspect - 0.5)
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    zero = torch.zeros_like(side)
    across = (width.where(flip < 0.5, -width), zero, (2 * left - 1) * (1 - width))
    down = (zero, height, (2 * top - 1) * (1 - height))
    grid = functional.affine_grid(
        torch.stack([*across, *down], 1).view(-1, 2, 3), list(x.shape), align_corners=False
    )
    x = functional.grid_sample(x, grid, padding_mode="border", align_corners=False)

    def change(uniform: Tensor) -> Tensor:
        """Up to 0.4 either way, for four images in five."""
        return (0.8 * (uniform - 0.5) * (jitter < 0.8)).view(-1, 1, 1, 1)

    x = x.lerp(x.mean((1, 2, 3), keepdim=True), change(contrast)) + change(light)
    return x.lerp(x.mean(1, keepdim=True), change(colour).where(grey.view(-1, 1, 1, 1) >= 0.2, 1))

"""Random views of images, for contrastive learning."""

import torch
from torch import Tensor
from torch.nn import functional

DRAWS = 10  # uniform numbers, for each image


def random_view(x: Tensor, random: torch.Generator | Tensor) -> Tensor:
    """A resized crop of 20% to 100% of each image, a flip, colour jitter, and at times greyscale.

    The images are already normalized, so brightness is a shift, and hue is left alone. `random` may be the
    uniform numbers themselves.
    """
    uniform = random if isinstance(random, Tensor) else torch.rand(DRAWS * len(x), generator=random)
    draws = uniform.view(DRAWS, -1).to(x)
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

    def change(share: Tensor) -> Tensor:
        """Up to 0.4 either way, for four images in five."""
        return (0.8 * (share - 0.5) * (jitter < 0.8)).view(-1, 1, 1, 1)

    x = x.lerp(x.mean((1, 2, 3), keepdim=True), change(contrast)) + change(light)
    return x.lerp(x.mean(1, keepdim=True), change(colour).where(grey.view(-1, 1, 1, 1) >= 0.2, 1))

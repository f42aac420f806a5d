"""An ordinary PyTorch module. rayfl passes `classes` because the constructor names it."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, classes: int, width: int = 16):
        super().__init__()
        self.conv = nn.Conv2d(1, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)
        self.hidden = nn.Linear(width * 4 * 4, 64)
        self.classifier = nn.Linear(64, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.max_pool2d(self.norm(self.conv(x)).relu(), 2)
        return self.classifier(self.hidden(x.flatten(1)).relu())

"""A workload's data and model in plain PyTorch, for rayfl's rivals. It shares no code with rayfl."""

import gzip
import io
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn

CACHE = Path(
    os.environ.get("RAYFL_DATA") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rayfl")
)
_FEWEST_SAMPLES = 10


@dataclass
class Workload:
    path: Path
    settings: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path) -> "Workload":
        return cls(Path(path), yaml.safe_load(Path(path).read_text()))

    def samples(self, split: str) -> tuple[Tensor, Tensor]:
        """Inputs between -1 and 1, and labels, of `train` or `test`."""
        data = self.settings["data"]
        read = {"fashion_mnist": _fashion_mnist, "cifar10": _cifar10}[data["source"]]
        x, y = read(split, data.get("subsample", {}).get(split))
        return torch.tensor(x) / 127.5 - 1, torch.tensor(y).long()

    def shards(self, y: Tensor) -> list[Tensor]:
        """Each client's rows."""
        partition = self.settings["data"]["partition"]
        random = np.random.default_rng(0)
        clients = partition["clients"]
        if partition["name"] == "iid":
            return list(torch.from_numpy(random.permutation(len(y))).view(clients, -1))
        owners = np.empty(len(y), np.int64)
        for label in y.unique():
            shares = random.dirichlet([partition["alpha"]] * clients)
            rows = (y == label).numpy()
            owners[rows] = random.choice(clients, rows.sum(), p=shares)
        while (sizes := np.bincount(owners, minlength=clients)).min() < _FEWEST_SAMPLES:
            owners[random.integers(len(y))] = sizes.argmin()
        return list(torch.from_numpy(owners.argsort(kind="stable")).split(sizes.tolist()))

    def model(self) -> nn.Module:
        model = self.settings["model"]
        if model == "lenet":
            return nn.Sequential(
                *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
                *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
                *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
            )
        if model == "resnet8":
            return nn.Sequential(
                *(*_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
                *(_Block(64, 64), _Block(64, 128), _Block(128, 256)),
                *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)),
            )
        if isinstance(model, str):
            file, _, name = model.partition(":")
            return runpy.run_path(str(self.path.parent / file))[name]()
        first, second = model["hidden"]
        return nn.Sequential(
            *(nn.Flatten(), nn.Linear(784, first), nn.ReLU()),
            *(nn.Linear(first, second), nn.ReLU(), nn.Linear(second, 10)),
        )


@torch.no_grad()
def hits(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """1 for each sample that the model gets right."""
    model.eval()
    return (torch.cat([model(batch).argmax(1) for batch in x.split(256)]) == y).float()


def fit(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    rows: Tensor,
    train: dict[str, Any],
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    correct: Callable[[list[Tensor]], None] | None = None,
) -> None:
    """`loss` replaces cross-entropy, and `correct` changes the gradients in place."""
    optimizer = torch.optim.SGD(model.parameters(), lr=train["lr"], momentum=train.get("momentum", 0))
    model.train()
    for _ in range(train["epochs"]):
        for batch in rows[torch.randperm(len(rows))].split(train["batch_size"]):
            optimizer.zero_grad()
            inputs, labels = x[batch], y[batch]
            (loss(inputs, labels) if loss else nn.functional.cross_entropy(model(inputs), labels)).backward()
            if correct:
                correct([parameter.grad for parameter in optimizer.param_groups[0]["params"]])
            optimizer.step()


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(outputs)]


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            *_normed(inputs, outputs, 3, stride), nn.ReLU(), *_normed(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(*_normed(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.shortcut(x)).relu()


def _fashion_mnist(split: str, count: int | None) -> tuple[np.ndarray, np.ndarray]:
    folders = (CACHE / "fashion_mnist", Path("/usr/share/datasets/fashion-mnist"))

    def read(kind: str, header: int) -> np.ndarray:
        name = f"{'t10k' if split == 'test' else split}-{kind}-ubyte.gz"
        for folder in folders:
            for path in folder.rglob(name):
                return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
        sys.exit(f"{name} is in neither {folders[0]} nor {folders[1]}")

    return read("images-idx3", 16).reshape(-1, 1, 28, 28)[:count], read("labels-idx1", 8)[:count]


def _cifar10(split: str, count: int | None) -> tuple[np.ndarray, np.ndarray]:
    if (path := CACHE / "cifar10" / f"{split}.parquet").exists():
        from PIL import Image
        from pyarrow import parquet

        table = parquet.read_table(path)
        table = table.take(np.random.default_rng(0).permutation(len(table))[:count])
        x = np.stack([np.asarray(Image.open(io.BytesIO(one["bytes"]))) for one in table["img"].to_pylist()])
        y = table["label"].to_numpy()
    else:
        from torchvision.datasets import CIFAR10

        published = CIFAR10(CACHE / "cifar10", train=split == "train")
        x, y = published.data[:count], np.array(published.targets[:count])
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2)), y

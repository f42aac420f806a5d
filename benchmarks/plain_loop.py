"""The yardstick: FedAvg on Fashion-MNIST as one would write it by hand, and tuned to be hard to beat.

Two forked processes of one thread, preloaded float tensors, one reused model, `torch.optim.SGD`, and
weights exchanged through shared memory. It shares no code with rayfl.

    python benchmarks/plain_loop.py benchmarks/workloads/w1.yaml

It prints JSON: the time at which each round ended, and the final test accuracy.
"""

import gzip
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn
from torch.nn.utils import parameters_to_vector

PROCESSES = 2


def read(stem: str, header: int) -> torch.Tensor:
    """One of the four published files, from where rayfl finds or downloads them."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rayfl"
    folders = (
        Path(os.environ.get("RAYFL_DATA", cache)) / "fashion_mnist",
        Path("/usr/share/datasets/fashion-mnist"),
    )
    for folder in folders:
        for path in folder.rglob(f"{stem}-ubyte.gz"):
            return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))
    sys.exit(f"{stem}-ubyte.gz is in neither {folders[0]} nor {folders[1]}")


def load(prefix: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read(f"{prefix}-images-idx3", 16).view(-1, 1, 28, 28)
    return images / 127.5 - 1, read(f"{prefix}-labels-idx1", 8).long()


def build(model: object) -> nn.Module:
    if model == "lenet":
        return nn.Sequential(
            *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
        )
    assert model == {"name": "mlp", "hidden": [200, 200]}, model
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )


def pieces(vector: torch.Tensor, model: nn.Module) -> list[torch.Tensor]:
    parts = vector.split([parameter.numel() for parameter in model.parameters()])
    return [part.view_as(parameter) for part, parameter in zip(parts, model.parameters(), strict=True)]


@torch.no_grad()
def set_weights(model: nn.Module, weights: list[torch.Tensor]) -> None:
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.copy_(weight)


def main(path: str) -> None:
    workload = yaml.safe_load(Path(path).read_text())
    train, participants = workload["train"], workload["clients_per_round"]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y = load("train")
    shards = torch.randperm(len(y)).view(workload["data"]["partition"]["clients"], -1)
    model = build(workload["model"])
    server = parameters_to_vector(model.parameters()).detach().share_memory_()
    sums = torch.zeros(PROCESSES, len(server)).share_memory_()

    def serve(rank: int, pipe) -> None:
        optimizer = torch.optim.SGD(model.parameters(), lr=train["lr"])
        start, total = pieces(server, model), pieces(sums[rank], model)
        while clients := pipe.recv():
            sums[rank].zero_()
            for client in clients:
                set_weights(model, start)
                for _ in range(train["epochs"]):
                    for rows in shards[client][torch.randperm(shards.shape[1])].split(train["batch_size"]):
                        optimizer.zero_grad()
                        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                        optimizer.step()
                for part, parameter in zip(total, model.parameters(), strict=True):
                    part.add_(parameter.detach())
            pipe.send(True)

    fork, pipes = multiprocessing.get_context("fork"), []
    for rank in range(PROCESSES):
        ours, theirs = fork.Pipe()
        fork.Process(target=serve, args=(rank, theirs), daemon=True).start()
        pipes.append(ours)

    elapsed, started = [], time.perf_counter()
    for _ in range(workload["rounds"]):
        chosen = torch.randperm(len(shards))[:participants].tolist()
        for rank, pipe in enumerate(pipes):
            pipe.send(chosen[rank::PROCESSES])
        for pipe in pipes:
            pipe.recv()
        server.copy_(sums.sum(0) / participants)
        elapsed.append(time.perf_counter() - started)

    set_weights(model, pieces(server, model))
    x, y = load("t10k")
    with torch.no_grad():
        accuracy = (model(x).argmax(1) == y).float().mean().item()
    print(json.dumps({"elapsed": elapsed, "accuracy": accuracy}))


if __name__ == "__main__":
    main(sys.argv[1])

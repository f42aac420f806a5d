"""The yardstick: the rounds, and then any LP-FT, written by hand, and tuned to be hard to beat.

Two forked processes of one thread, preloaded float tensors, one reused model, `torch.optim.SGD`, clients
dealt out by size, and weights exchanged through shared memory. On a GPU it is one process.

    python benchmarks/plain_loop.py benchmarks/workloads/w1.yaml [cuda]

It prints JSON: the `ends` of the rounds as Unix times, the final test `accuracy`, and the seconds that
`personalizing` took.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from plain_methods import METHODS
from plain_parts import Workload, fit, hits
from torch import Tensor

PROCESSES = 2


class Simulation:
    def __init__(self, workload: Workload, device: str) -> None:
        self.settings = workload.settings
        self.processes = PROCESSES if device == "cpu" else 1
        x, y = workload.samples("train")
        self.shards = [rows.to(device) for rows in workload.shards(y)]
        self.train_set = x.to(device), y.to(device)
        self.test_set = [part.to(device) for part in workload.samples("test")]
        self.model = workload.model().to(device)
        algorithm = self.settings.get("algorithm", {"name": "fedavg"})["name"]
        self.method = METHODS[algorithm](self.model, self.settings, len(self.shards), self.processes)

    def train(self, rank: int, clients: list[int]) -> None:
        for client in clients:
            self.method.train(rank, client, *self.train_set, self.shards[client])

    def personalize(self, rank: int, clients: list[int]) -> list[Tensor]:
        """Each client's accuracy on every client. The frozen body's features are computed just once."""
        x, y = self.train_set
        options = self.settings["train"] | self.settings["personalize"]
        probing = options | {"epochs": options["lp_epochs"], "lr": options["lp_lr"]}
        tuning = options | {"epochs": options["epochs"] - options["lp_epochs"]}
        rows = []
        for client in clients:
            own = self.shards[client]
            self.method.load()
            with torch.no_grad():
                features = self.model[:-1](x[own])
            fit(self.model[-1], features, y[own], torch.arange(len(own)), probing)
            fit(self.model, x, y, own, tuning)
            rows.append(hits(self.model, *self.test_set).view(len(self.shards), -1).mean(1).tolist())
        return rows

    def dealt(self, clients: list[int]) -> list[list[int]]:
        """Each process's clients, with about equal numbers of samples."""
        hands = [[] for _ in range(self.processes)]
        loads = [0] * self.processes
        for client in sorted(clients, key=lambda client: -len(self.shards[client])):
            rank = loads.index(min(loads))
            hands[rank].append(client)
            loads[rank] += len(self.shards[client])
        return hands


def start_workers(simulation: Simulation) -> Callable[[str, list[int]], list[Any]]:
    """A function that has a method of `simulation` run on some clients."""
    if simulation.processes == 1:
        return lambda method, clients: [getattr(simulation, method)(0, clients)]

    def serve(rank: int, pipe: Any) -> None:
        while True:
            method, clients = pipe.recv()
            pipe.send(getattr(simulation, method)(rank, clients))

    fork = multiprocessing.get_context("fork")
    pipes = []
    for rank in range(simulation.processes):
        ours, theirs = fork.Pipe()
        fork.Process(target=serve, args=(rank, theirs), daemon=True).start()
        theirs.close()  # or a worker's death would go unnoticed
        pipes.append(ours)

    def call(method: str, clients: list[int]) -> list[Any]:
        for pipe, hand in zip(pipes, simulation.dealt(clients), strict=True):
            pipe.send((method, hand))
        return [pipe.recv() for pipe in pipes]

    return call


def main(path: str, device: str = "cpu") -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    simulation = Simulation(Workload.read(path), device)
    call = start_workers(simulation)
    settings, shards = simulation.settings, simulation.shards
    ends = []
    for _ in range(settings["rounds"]):
        chosen = torch.randperm(len(shards))[: settings["clients_per_round"]].tolist()
        call("train", chosen)
        simulation.method.update(chosen, sum(len(shards[client]) for client in chosen))
        simulation.method.server[0].item()  # waits for a GPU
        ends.append(time.time())

    if "personalize" in settings:
        matrix = torch.tensor([row for rows in call("personalize", list(range(len(shards)))) for row in rows])
        result = {"personalizing": time.time() - ends[-1], "accuracy": matrix.mean().item()}
    else:
        simulation.method.load()
        result = {"accuracy": hits(simulation.model, *simulation.test_set).mean().item()}
    print(json.dumps({"ends": ends} | result))


if __name__ == "__main__":
    main(*sys.argv[1:])

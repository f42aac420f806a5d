"""Algorithms whose server notes what the driver has spent, and one whose clients sleep."""

import os
import time
from typing import Any

import torch

import rayfl
from rayfl.algorithms.fedper import FedPer
from rayfl.algorithms.scaffold import Scaffold
from rayfl.distributed import transport
from rayfl.distributed.calls import Calls
from rayfl.distributed.members import PoolMembers


class Sleeping(rayfl.FedAvg):
    seconds: float = 0.2  # for a client of 60 samples

    def train(self, client: rayfl.Client) -> None:
        seconds = self.seconds * client.samples / 60
        time.sleep(seconds)
        client.send_each("sleep", {"seconds": torch.tensor(seconds), "process": torch.tensor(os.getpid())})

    def update(self, server: rayfl.Server) -> None:
        super().update(server)
        sleeps = server.collected["sleep"].values()
        server.log["slept"] = sum(float(sleep["seconds"]) for sleep in sleeps)
        server.log["actors"] = len({int(sleep["process"]) for sleep in sleeps})
        server.log["driver_cpu"] = time.process_time()


class _CountsCalls(rayfl.FedAvg):
    is_remote: bool = False  # whether the driver treats its actors as if they were on other nodes

    def update(self, server: rayfl.Server) -> None:
        super().update(server)
        if self.is_remote:
            PoolMembers.is_here = lambda members, slot: False
        if not hasattr(Calls, "counted"):
            Calls.counted, send = 0, Calls.send

            def counted(*arguments: Any) -> None:
                Calls.counted += 1
                send(*arguments)

            Calls.send = counted
        server.log |= {"calls": Calls.counted, "driver_cpu": time.process_time()}


class CountedFedAvg(_CountsCalls):
    pass


class CountedFedPer(_CountsCalls, FedPer):
    pass


class CountedScaffold(Scaffold):
    """Counts the bytes of every tensor that the driver packs for Ray, or unpacks."""

    def update(self, server: rayfl.Server) -> None:
        super().update(server)
        if not hasattr(transport, "counted"):
            _count_tensors()
        server.log["driver_bytes"] = transport.counted


def _count_tensors() -> None:
    transport.counted = 0
    pack, unpack = transport._Packer.reducer_override, transport._PacketContents.restored

    def counted(value: Any) -> Any:
        transport.counted += value.nbytes if isinstance(value, torch.Tensor) else 0
        return value

    transport._Packer.reducer_override = lambda packer, value: pack(packer, counted(value))
    transport._PacketContents.restored = lambda contents, *reference: counted(unpack(contents, *reference))

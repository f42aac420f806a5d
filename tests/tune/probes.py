"""A user's own methods, which note their work in a folder and misbehave on request."""

import os
import time
import traceback
from pathlib import Path

import torch

import rayfl


def note(folder, name, text):
    if any(frame.f_code.co_name == "rehearse" for frame, _ in traceback.walk_stack(None)):
        return
    with Path(folder, name).open("a") as file:
        print(text, file=file)


class Probe(rayfl.FedAvg):
    notes: str
    knob: int = 0
    fault: str = ""  # in round 2
    warmup_rounds: int = 0

    def warmup(self, rounds):
        return self.warmup_rounds

    def update(self, server):
        notes = Path(self.notes)
        if server.round == 2 and self.fault and not (notes / f"no {self.fault}").exists():
            if self.fault == "raise":
                raise KeyError("the user's own bug")
            if self.fault == "die once":
                (notes / "no die once").touch()
            if self.fault.startswith("die"):
                os._exit(1)
            note(notes, "hanging", os.getpid())
            time.sleep(600)
        note(notes, "rounds", f"{self.knob} {server.round}")
        note(notes, "participants", server.participants)
        super().update(server)


class Tuned(rayfl.Personalizer):
    notes: str
    epochs: int = 1

    def personalize(self, client):
        if client.index == 0:
            note(self.notes, "personalized", self.lr)
        client.fit()


class OnGpu(rayfl.FedAvg):
    notes: str

    def train(self, client):
        import ray

        bundles = ray.util.get_current_placement_group().bundle_specs
        note(self.notes, "places", (os.getpid(), ray.get_gpu_ids(), [bundle["GPU"] for bundle in bundles]))
        client.fit()


def sites():
    rows = torch.arange(120)
    return {"x": torch.stack([rows.sin(), rows.cos()], 1), "y": rows % 2, "site": rows % 3}

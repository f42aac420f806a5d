"""Counts the samples that each client of a cohort predicts rightly as it trains."""

import torch
from torch import Tensor

from rayfl.engine.cohort.layers import Pass


class Hits:
    def __init__(self, clients: int, device: torch.device) -> None:
        self.right = torch.zeros(clients, device=device)
        self.predicted = [0] * clients

    def add(self, run: Pass, y: Tensor, batch_logits: list[tuple[slice, Tensor]]) -> None:
        """Of one step. Where two entries have the same client, the later one counts."""
        sizes, done = run.sizes, set[int]()
        for clients, logits in reversed(batch_logits):
            members = range(len(sizes))[clients]
            if not done.isdisjoint(members):
                continue
            done.update(members)
            real = clients, slice(logits.shape[1])
            is_right = logits.argmax(2) == y[real]
            if run.is_padded:
                is_right &= run.shares[real] > 0
            self.right[members.start : members.stop].add_(is_right.sum(1))
            for client in members:
                self.predicted[client] += sizes[client]

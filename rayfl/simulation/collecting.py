"""The aggregator for a rule or an attack that needs all of a round's updates at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayfl.core.server import Server
from rayfl.core.tensors import Tensors, as_tensor
from rayfl.core.uploads import Totals, Upload
from rayfl.simulation.aggregation import Aggregator
from rayfl.simulation.attacks import InformedAttack
from rayfl.simulation.clipping import clip_in_place
from rayfl.simulation.robust_rules import AggregationRule, ClippedMean, RobustRule, by_columns
from rayfl.simulation.updates import UPDATE, VECTOR, VectorLayout

_COPIES = 2  # of the updates: as they arrive, and in one matrix


@dataclass(frozen=True)
class CollectingAggregator(Aggregator):
    layout: VectorLayout
    rule: AggregationRule
    attack: InformedAttack | None
    faulty: frozenset[int]

    def add(self, totals: Totals, client: int, key: str, upload: Upload) -> None:
        if key == UPDATE:
            upload = Upload("each", upload.tensors | {"weight": as_tensor(upload.weight)})
        totals.add(client, key, upload)

    def combine(self, totals: Totals, server: Server) -> dict[str, Tensors]:
        received = super().combine(totals, server)
        if not (sent := totals.each.pop(UPDATE, None)):
            return received  # as in a closing phase
        clients = sorted(sent)
        weights = torch.tensor([float(sent[client]["weight"]) for client in clients])
        updates = torch.stack([sent.pop(client)[VECTOR] for client in clients])
        is_faulty = torch.tensor([client in self.faulty for client in clients])
        if self.attack and is_faulty.any():
            updates[is_faulty] = self._forged(self.attack, updates, is_faulty, server)
        if isinstance(self.rule, RobustRule):
            return received | {UPDATE: {VECTOR: self.rule.combine(updates)}}
        return received | {UPDATE: {VECTOR: (weights / (weights.sum() or 1)).to(updates) @ updates}}

    def held_bytes(self, participants: int) -> int:
        return _COPIES * participants * self.layout.nbytes

    def _forged(self, attack: InformedAttack, updates: Tensor, is_faulty: Tensor, server: Server) -> Tensor:
        if is_faulty.all():
            return torch.zeros_like(updates[0])
        forged = by_columns(updates, lambda block: attack.forged(block[~is_faulty], int(is_faulty.sum())))
        if isinstance(self.rule, ClippedMean):  # the honest updates have been clipped on their way
            clip_in_place(forged, self.rule.step().bound(server.broadcast))
        return forged

"""The dual-adapter layer of FedDPA. With α the share of the local adapter,

    y = W·u + scale·[(1 − α)·B_G·A_G·drop(u) + α·B_L·A_L·drop(u)].

The outputs are mixed, never the factors, and α may differ from row to row of a batch. With no local
adapter it is plain LoRA.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Mix:
    """What all of a model's mixed layers read."""

    share: float | Tensor = 0.0  # α: for all, or for each sample
    is_training: bool = False
    detaches: bool = False  # whether no gradient passes through a shared branch that is not being trained


class LowRank(nn.Module):
    """u ↦ B·A·u. With `qkv`, the output's first and last thirds each have a pair, and the keys none."""

    def __init__(self, inputs: int, outputs: int, rank: int, qkv: bool) -> None:
        super().__init__()
        pairs = 2 if qkv else 1
        self.down = nn.Parameter(torch.empty(pairs, rank, inputs))
        self.up = nn.Parameter(torch.empty(pairs, outputs // 3 if qkv else outputs, rank))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.down.shape[2] ** -0.5
        nn.init.uniform_(self.down, -bound, bound)
        nn.init.zeros_(self.up)

    def forward(self, u: Tensor) -> Tensor:
        parts = [u @ down.T @ up.T for down, up in zip(self.down, self.up, strict=True)]
        if len(parts) == 1:
            return parts[0]
        queries, values = parts
        return torch.cat([queries, torch.zeros_like(queries), values], -1)

    def factors(self) -> tuple[Tensor, Tensor]:
        """One A and one B with the same product."""
        if len(self.up) == 1:
            return self.down[0], self.up[0]
        keys = self.up.new_zeros(self.up.shape[1], 0)
        return self.down.flatten(0, 1), torch.block_diag(self.up[0], keys, self.up[1])


class Mixed(nn.Module):
    """A shared branch and, once it has been added, a local one. A branch with no share does not run."""

    def __init__(self, shared: LowRank | nn.Linear, mix: Mix, dropout: float = 0) -> None:
        super().__init__()
        self.shared = shared
        self.mix = mix
        self.dropout = dropout
        self.local: LowRank | nn.Linear | None = None

    def add_local(self) -> nn.Module:
        self.local = copy.deepcopy(self.shared)
        self.local.reset_parameters()
        return self.local

    def forward(self, u: Tensor) -> Tensor:
        share = self.mix.share
        if self.local is None or (isinstance(share, float) and share == 0):
            return self._through(self.shared, u)
        if isinstance(share, float) and share == 1:
            return self._through(self.local, u)
        shared, local = self._through(self.shared, u), self._through(self.local, u)
        if self.mix.detaches and not next(self.shared.parameters()).requires_grad:
            shared = shared.detach()
        if isinstance(share, Tensor):  # a beam search has several rows for each sample
            share = share.to(local).repeat_interleave(len(u) // len(share)).view(-1, *[1] * (u.dim() - 1))
        return (1 - share) * shared + share * local

    def _through(self, branch: nn.Module, u: Tensor) -> Tensor:
        return branch(functional.dropout(u.float(), self.dropout, self.mix.is_training))


class AdaptedLinear(nn.Module):
    def __init__(self, base: nn.Module, adapter: Mixed, scale: float) -> None:
        super().__init__()
        self.base = base
        self.adapter = adapter
        self.scale = scale

    @property
    def weight(self) -> Tensor:
        """Some backbones read a layer's `weight` to learn its dtype."""
        return self.base.get_parameter("weight")

    def forward(self, u: Tensor) -> Tensor:
        y = self.base(u)
        return y + (self.scale * self.adapter(u)).to(y.dtype)

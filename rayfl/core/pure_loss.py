"""A loss whose tensors are data, so that an engine can take it for many clients at once."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rayfl.core.client import Step
from rayfl.core.tensors import State

DRAWN = "drawn"


@dataclass(frozen=True)
class PureLoss:
    """The loss `function(step, own)`, in which only `own` and the batch differ from client to client.

    On a GPU the function runs under `torch.vmap`, and the compiled engine replays its operations. So it must
    have no side effect, draw no random number, read no tensor's value in Python, and change no tensor in
    place.

    Args:
        own: The client's tensors, or dicts of them. What the function assigns to an entry is there in the
            next step, and after the fit. An entry keeps its shape.
        draw: Makes one step's random numbers on the CPU, which the function finds in `own["drawn"]`.
    """

    function: Callable[[Step, State], Tensor]
    own: State = field(default_factory=dict)
    draw: Callable[[], Tensor] | None = None

    def __call__(self, step: Step) -> Tensor:
        return self.function(step, self.own_for_step(step.x.device))

    def own_for_step(self, device: torch.device) -> State:
        """`own`, with the next step's random numbers."""
        if self.draw:
            self.own[DRAWN] = self.draw().to(device)
        return self.own

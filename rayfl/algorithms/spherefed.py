"""SphereFed: Dong et al., "SphereFed: Hyperspherical Federated Learning", ECCV 2022.

The head W has fixed orthonormal rows. With z = f / ‖f‖, the body trains on the mean square of Wz − onehot(y).

After the last round each client sends Σ zzᵀ and Σ z·onehot(y)ᵀ, and the server replaces W by the ridge
regression on all their features. Curves show the model before that.
"""

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize

from rayfl.algorithms.fixed_directions import FixedDirections
from rayfl.core.client import Client, Loss, Step
from rayfl.core.pure_loss import PureLoss
from rayfl.core.server import Server
from rayfl.core.tensors import State, in_float64


def _one_hot(y: Tensor, classes: int) -> Tensor:
    return y[:, None] == torch.arange(classes, device=y.device)


def _squared_error(step: Step, own: State) -> Tensor:
    logits = step.forward().logits
    return (logits - _one_hot(step.y, logits.shape[1]).to(logits.dtype)).square().mean()


class SphereFed(FixedDirections):
    """Features on a sphere under a fixed head, which is solved for after the rounds."""

    paper = "Dong et al., 2022"
    search_space = {"ridge": {"loguniform": [0.0001, 10]}}
    ridge: PositiveFloat = 1e-3

    def loss(self, client: Client) -> Loss:
        return PureLoss(_squared_error)

    def conclude(self, client: Client) -> None:
        (logits, features), y = client.outputs()
        z = normalize(in_float64(features))
        client.send_sum("moments", {"features": z.T @ z, "labels": z.T @ _one_hot(y, logits.shape[1]).to(z)})

    def conclude_server(self, server: Server) -> None:
        moments, [name] = server.received["moments"], server.layout.parameters("head")
        penalty = self.ridge * torch.eye(len(moments["features"]))
        solved = torch.linalg.solve(moments["features"] + penalty, moments["labels"])
        server.weights |= {name: solved.T.float().contiguous()}

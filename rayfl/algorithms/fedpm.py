"""FedPM: Isik et al., "Sparse Random Networks for Communication-Efficient Federated Learning", ICLR 2023.

Each matrix and kernel is replaced by fixed weights ±e / √fan_in with random signs, and the other parameters
keep their first values. What is learnt is each weight's probability p of being kept.

A client trains logit(p) with Adam at `train.lr`, and draws a mask for each batch. The gradient passes through
the draw, multiplied by p. It uploads one more draw, at a bit for each weight. The new p is the mean of those
masks, within [0.01, 0.99]. The global model holds p times the fixed weights, and curves show that model. The
final model keeps the weights whose p is above a half.
"""

import math
from functools import partial

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import Tensor

from rayfl.core.client import Client, Step
from rayfl.core.errors import InputError
from rayfl.core.methods import Algorithm
from rayfl.core.model import Model
from rayfl.core.pure_loss import PureLoss
from rayfl.core.server import Server
from rayfl.core.tensors import State, Tensors, as_vector, from_vector

_LEAST = 0.01


class FedPM(Algorithm):
    """Learns a mask over fixed random weights, and uploads a bit for each."""

    paper = "Isik et al., 2023"
    _fixed: Tensors = PrivateAttr()

    def prepare(self, model: Model) -> None:
        trained = {name: model.module.get_parameter(name) for name in model.layout.parameters()}
        self._fixed = {
            name: (2 * torch.randint_like(weight, 2) - 1) * (math.e / math.sqrt(weight[0].numel()))
            for name, weight in trained.items()
            if weight.dim() > 1
        }
        if not self._fixed:
            raise InputError(f"{self.title} masks matrices and kernels, but the model trains none")
        for name, fixed in self._fixed.items():
            trained[name].detach().copy_(fixed * torch.randn_like(fixed).sigmoid().clamp(_LEAST, 1 - _LEAST))

    def train(self, client: Client) -> None:
        fixed = {name: weight.to(client.device) for name, weight in self._fixed.items()}
        start, size = client.weights, sum(map(torch.numel, fixed.values()))
        uniform = partial(torch.rand, size, generator=client.generator("masks"))

        def loss(step: Step, own: State) -> Tensor:
            p = as_vector({name: step.weights[name] for name in own["fixed"]}).sigmoid()
            mask = (own["drawn"] < p) + (p.square() - p.square().detach()) / 2
            masked = from_vector(mask * as_vector(own["fixed"]), own["fixed"])
            return step.task_loss(step.forward(weights=masked).logits)

        client.load({name: (start[name] / weight).logit(_LEAST) for name, weight in fixed.items()})
        client.fit(
            *fixed,
            loss=PureLoss(loss, {"fixed": fixed}, uniform),
            optimizer="adam",
            momentum=0,
            weight_decay=0,
        )
        end = client.weights
        kept = uniform() < as_vector({name: end[name] for name in fixed}).sigmoid().cpu()
        client.send_each("mask", {"bits": torch.from_numpy(np.packbits(kept.numpy()))})
        client.send_mean("weights", {name: end[name] for name in client.layout.buffers()}, client.samples)

    def update(self, server: Server) -> None:
        fixed, masks = as_vector(self._fixed), server.collected["mask"].values()
        votes = sum(
            np.unpackbits(mask["bits"].numpy(), count=len(fixed)).astype(np.float32) for mask in masks
        )
        p = torch.as_tensor(votes / len(masks)).clamp(_LEAST, 1 - _LEAST)
        server.weights = server.received["weights"] | from_vector(p * fixed, self._fixed)

    def conclude_server(self, server: Server) -> None:
        server.weights |= {
            name: own * (server.weights[name] / own > 0.5) for name, own in self._fixed.items()
        }

"""FedPAC: Xu et al., "Personalized Federated Learning with Feature Alignment and Classifier Collaboration",
ICLR 2023.

A participant trains its head for `head_epochs`, and then the body for `train.epochs` on
ℓ + alignment·MSE(f, c_y), where c are the shared class centroids, or its own where there is none yet.

The server replies with a mix Σ α_j·h_j of the round's heads. α minimizes αᵀ(diag(v) + D)α over the simplex,
where D_jl = ⟨H_i − H_j, H_i − H_l⟩, H_i holds the class means times the class shares, and v_i is the variance
of that estimate. Shares of 0.001 or less are dropped. A class that no participant has keeps its centroid.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import mse_loss

from rayfl.algorithms.class_means import class_means
from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.model import Model
from rayfl.core.pure_loss import PureLoss
from rayfl.core.server import Server
from rayfl.core.tensors import State

_LEAST_SHARE = 1e-3


def head_shares(summaries: Tensor, variances: Tensor) -> Tensor:
    """Row i is client i's α, for a row of H and a v from each client.

    For x ≥ 0, ‖Ax‖² + (Σx − 1)² is least on the ray through the point of the simplex with the least ‖Aα‖².
    """
    from scipy.optimize import nnls

    columns = torch.linalg.qr(summaries.double().T).R  # as far apart as the H, and no longer than their count
    noise = variances.double().clamp(min=0).sqrt().diag()
    ones = columns.new_ones(1, len(variances))
    target = [0.0] * (len(columns) + len(noise)) + [1.0]
    matrices = (torch.cat([columns - own[:, None], noise, ones]).numpy() for own in columns.T)
    rays = torch.stack([torch.from_numpy(nnls(a, target, maxiter=30 * len(noise))[0]) for a in matrices])
    return (rays / rays.sum(1, keepdim=True)).float()


class FedPAC(FedAvg):
    """Features aligned to shared centroids, and each head a mix of similar clients' heads."""

    paper = "Xu et al., 2023"
    private = ("head",)
    search_space = {"alignment": {"loguniform": [0.1, 10]}}
    alignment: NonNegativeFloat = 1.0
    head_epochs: PositiveInt = 1
    head_lr: PositiveFloat = 0.1

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        model.require_features()
        model.require_two_parts(self.title)

    def localize(self, client: Client) -> None:
        client.load(client.state.pop("mixed_head", {}))

    def train(self, client: Client) -> None:
        self.localize(client)
        (_, features), y = client.outputs()
        centroids, counts = class_means(features, y, len(client.class_counts))
        summary = (centroids * counts / client.samples).flatten()
        variance = (features.square().sum(1).mean() - summary.square().sum()) / client.samples
        if shared := client.received.get("centroids"):
            centroids = shared["means"].where(shared["known"], centroids)

        def loss(step: Step, own: State) -> Tensor:
            logits, features = step.forward()
            return step.task_loss(logits) + self.alignment * mse_loss(features, own["centroids"][step.y])

        client.fit("head", epochs=self.head_epochs, lr=self.head_lr, stream="head")
        client.fit("body", loss=PureLoss(loss, {"centroids": centroids}))

        trained, _ = client.outputs()
        means, _ = class_means(trained.features, y, len(counts))
        weights = client.weights
        client.send_sum("classes", {"sums": means * counts, "counts": counts})
        client.send_each("head", {name: weights[name] for name in client.layout.parameters("head")})
        client.send_each("statistics", {"summary": summary, "variance": variance})

    def update(self, server: Server) -> None:
        super().update(server)
        sums, counts = (server.received["classes"][name] for name in ("sums", "counts"))
        old = server.broadcast.get("centroids", {"means": 0, "known": False})
        seen = counts > 0
        means = (sums / counts).where(seen, old["means"])
        server.broadcast["centroids"] = {"means": means, "known": seen | old["known"]}

        def stacked(key: str, name: str) -> Tensor:
            return torch.stack([upload[name] for upload in server.collected[key].values()])

        shares = head_shares(stacked("statistics", "summary"), stacked("statistics", "variance"))
        shares *= (shares > _LEAST_SHARE) | (shares == shares.amax(1, keepdim=True))
        shares /= shares.sum(1, keepdim=True)
        heads = {n: torch.tensordot(shares, stacked("head", n), 1) for n in server.layout.parameters("head")}
        for row, client in enumerate(server.collected["head"]):
            server.replies[client] = {"mixed_head": {name: mixed[row] for name, mixed in heads.items()}}

"""FedETF's second stage: Li et al., "No Fear of Classifier Biases", ICCV 2023.

A client trains all but the frame M on the balanced softmax. Then, `alternations` times and on the task's
plain loss, it trains M alone at `frame_lr`, and the projection and scale alone. Every phase lasts `epochs`.
"""

from pydantic import NonNegativeFloat, NonNegativeInt

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer, Setup
from rayfl.core.penalties import balanced_softmax


class FrameTune(Personalizer):
    """After FedETF: trains its frame and its projection in turn."""

    paper = "Li et al., 2023"
    search_space = {"frame_lr": {"loguniform": [0.001, 0.1]}}
    epochs: NonNegativeInt = 3
    lr: NonNegativeFloat = 0.05
    frame_lr: NonNegativeFloat = 0.1
    alternations: NonNegativeInt = 20

    def check(self, setup: Setup) -> None:
        if "frame" not in setup.layout.groups:
            raise InputError(f"{self.title} trains the frame of fedetf, so it follows no other. Use ft.")

    def personalize(self, client: Client) -> None:
        client.fit("body", "head", loss=balanced_softmax(client))
        for _ in range(self.alternations):
            client.fit("frame", lr=self.frame_lr)
            client.fit("head")

"""The FedOpt family: FedAvg with a server optimizer. server_optimizers.py has the rules.

Hsu et al., "Measuring the Effects of Non-Identical Data Distribution for Federated Visual
Classification", 2019 (FedAvgM); Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
The adaptive ones need `server.lr` tuned.
"""

from typing import Annotated

from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.server_optimizers import SERVER_OPTIMIZERS, Adagrad, Adam, HeavyBall, Yogi

_ADAPTIVE = {"server.lr": {"loguniform": [0.001, 0.3]}}


class FedAvgM(FedAvg):
    """FedAvg with momentum on the server."""

    paper = "Hsu et al., 2019"
    search_space = {"server.momentum": {"uniform": [0.3, 0.95]}}
    server: Annotated[HeavyBall, SERVER_OPTIMIZERS.validator("heavy_ball")] = HeavyBall(name="heavy_ball")


class FedAdagrad(FedAvg):
    """FedAvg with Adagrad on the server."""

    paper = "Reddi et al., 2021"
    search_space = _ADAPTIVE
    server: Annotated[Adagrad, SERVER_OPTIMIZERS.validator("adagrad")] = Adagrad(name="adagrad")


class FedAdam(FedAvg):
    """FedAvg with Adam on the server."""

    paper = "Reddi et al., 2021"
    search_space = _ADAPTIVE
    server: Annotated[Adam, SERVER_OPTIMIZERS.validator("adam")] = Adam(name="adam")


class FedYogi(FedAvg):
    """FedAvg with Yogi on the server."""

    paper = "Reddi et al., 2021"
    search_space = _ADAPTIVE
    server: Annotated[Yogi, SERVER_OPTIMIZERS.validator("yogi")] = Yogi(name="yogi")

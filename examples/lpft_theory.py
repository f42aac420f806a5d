"""The LP-FT paper's two-layer linear model: where LP-FT has the lower global loss, and where FT has.

Client i's targets are y = Vᵢᵀ·B·x, with B's rows orthonormal and Vᵢ = [common; λ·eᵢ]. Every client starts
from the true B and V = [common; 0]. FT takes one gradient step on both. LP-FT first solves for V.

    python examples/lpft_theory.py [FIGURE.png]
"""

import sys
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure


@dataclass(frozen=True)
class World:
    clients: int = 5
    common: tuple[float, ...] = (1, 1, 1)
    heterogeneity: float = 1.0  # λ
    noise: float | None = None  # ε, for inputs x = eᵢ + ε·z; None for x ~ N(0, I) on every client

    @property
    def body(self) -> np.ndarray:
        """The rows that meet the clients' own part of V are their input directions."""
        return np.roll(np.eye(len(self.common) + self.clients), len(self.common), axis=0)

    def target(self, client: int) -> np.ndarray:
        return self.body.T @ np.concatenate([self.common, self.heterogeneity * np.eye(self.clients)[client]])

    def moment(self, client: int) -> np.ndarray:
        """E[x·xᵀ]."""
        identity = np.eye(len(self.body))
        return identity if self.noise is None else np.diag(identity[client]) + self.noise**2 * identity

    def personalize(self, client: int, lr: float, probes: bool) -> tuple[np.ndarray, np.ndarray]:
        body, head = self.body, np.concatenate([self.common, np.zeros(self.clients)])
        moment, target = self.moment(client), self.target(client)
        if probes:
            head = np.linalg.solve(body @ moment @ body.T, body @ moment @ target)
        gradient = moment @ (body.T @ head - target)
        return body - lr * np.outer(head, gradient), head - lr * body @ gradient

    def losses(self, lr: float, probes: bool) -> np.ndarray:
        """Half the mean squared error of client 0's model, on each client. All clients are alike."""
        body, head = self.personalize(0, lr, probes)
        errors = [body.T @ head - self.target(client) for client in range(self.clients)]
        return np.array([error @ self.moment(client) @ error / 2 for client, error in enumerate(errors)])


def draw(path: str) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    first, *maps = figure.subplots(1, 3)
    rates, world = np.linspace(0.002, 0.5, 100), World()
    for name, probes, colour in (("FT", False, "#b2182b"), ("LP-FT", True, "#2166ac")):
        losses = np.array([world.losses(lr, probes) for lr in rates])
        first.plot(rates, losses.mean(1), color=colour, label=f"{name}, global")
        first.plot(rates, losses[:, 0], color=colour, linestyle="--", label=f"{name}, local")
    first.set(xlabel="Step size η", ylabel="Loss", title="Concept shift, λ = 1")
    first.legend(frameon=False)

    lambdas = np.linspace(0.1, 2, 30)
    for axes, noise, title in zip(
        maps, (None, 0.5), ("Concept shift", "With covariate shift, ε = 0.5"), strict=True
    ):
        worlds = [World(heterogeneity=value, noise=noise) for value in lambdas]
        gain = [[w.losses(lr, False).mean() - w.losses(lr, True).mean() for lr in rates] for w in worlds]
        mesh = axes.pcolormesh(rates, lambdas, gain, cmap="RdBu", vmin=-1, vmax=1)
        axes.contour(rates, lambdas, gain, [0], colors="black", linewidths=1)
        axes.set(xlabel="Step size η", ylabel="Heterogeneity λ", title=title)
        axes.text(0.12, 0.04, "FT wins", transform=axes.transAxes)
        axes.text(0.97, 0.04, "LP-FT wins", transform=axes.transAxes, ha="right")
    figure.colorbar(mesh, ax=maps, label="Global loss, FT less LP-FT", extend="both")
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")


if __name__ == "__main__":
    draw(sys.argv[1] if len(sys.argv) > 1 else "lpft_theory.png")

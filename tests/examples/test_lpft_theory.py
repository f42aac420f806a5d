import runpy
from pathlib import Path

import numpy as np
import pytest

# By its path, since Opacus installs a package that is named `examples`.
EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "lpft_theory.py")
World, draw = EXAMPLE["World"], EXAMPLE["draw"]


@pytest.mark.parametrize(
    ("noise", "lr", "probes", "loss"),
    [
        *((None, 0.1, False, 0.5), (None, 0.25, False, 0.8), (None, 0.5, False, 2.1), (None, 0.5, True, 0.8)),
        *((0.5, 0.1, False, 0.55625), (0.5, 0.3, False, 0.75625), (0.5, 0.3, True, 0.6)),
    ],
)
def test_global_losses_match_the_closed_forms(noise, lr, probes, loss):
    assert World(noise=noise).losses(lr, probes).mean() == pytest.approx(loss)


def test_only_ft_moves_the_body():
    world = World(heterogeneity=2)
    moved = [np.linalg.norm(world.personalize(1, 0.3, probes)[0] - world.body) for probes in (False, True)]
    assert moved == pytest.approx([0.3 * 2 * np.sqrt(3), 0])


@pytest.mark.slow
def test_it_draws_a_figure(tmp_path):
    draw(tmp_path / "theory.png")
    assert (tmp_path / "theory.png").read_bytes().startswith(b"\x89PNG")

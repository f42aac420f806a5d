import sys

import pytest

import rayfl
from tests.support import Simulation, simulate, small


def model(**options):
    return {"name": "timm", "backbone": "test_resnet", "pretrained": False} | options


def test_a_backbone_trains_under_a_new_head():
    simulation = simulate(model=model(size=16), rounds=1)
    assert simulation.weights["head.weight"].shape[0] == 4
    assert not simulation.weights["body.1.conv1.0.weight"].equal(
        simulation.job.initial["body.1.conv1.0.weight"]
    )


@pytest.mark.parametrize(
    ("backbone", "message"),
    [("no_such_net", "timm cannot load 'no_such_net'"), ("test_vit", r"Set model\.size")],
)
def test_bad_backbones(backbone, message):
    with pytest.raises(rayfl.InputError, match=message):
        Simulation.of(small(model=model(backbone=backbone)))


def test_without_timm_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(rayfl.InputError, match=r"pip install '\.\[timm\]'"):
        Simulation.of(small(model=model()))

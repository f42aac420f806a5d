"""A pretrained backbone gets its own normalization, whatever range the images come in."""

import json
import shutil

import numpy as np
import pytest
import torch

import rayfl
from rayfl.core.notices import Caution
from rayfl.runner.preparation import prepare
from tests.backbones import adapting
from tests.support import assert_close, small

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers(256, size=(40, 3, 6, 6), dtype=np.uint8)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
NORMALIZED = (IMAGES / 255 - MEAN[:, None, None]) / STD[:, None, None]


@pytest.fixture(params=["hf", "timm"])
def model(request, backbones, tmp_path, monkeypatch):
    """The settings of a model whose backbone expects MEAN and STD."""
    if request.param == "hf":
        folder = shutil.copytree(backbones("vit"), tmp_path / "vit")
        stored = {"image_mean": MEAN.tolist(), "image_std": STD.tolist()}
        (folder / "preprocessor_config.json").write_text(json.dumps(stored))
        return adapting(folder)["model"]
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _, **options: create(name, False, **options))
    return {"name": "timm", "backbone": "resnet10t"}


@pytest.fixture
def received(model, tmp_path):
    """What the backbone gets for all the images, and the notices."""

    def received(images, changes=None):
        np.savez(tmp_path / "images.npz", x=images, y=np.arange(len(images)) % 2)
        data = {"source": tmp_path / "images.npz", "partition": {"name": "iid", "clients": 2}}
        prepared = prepare(
            small({"data": data, "model": model, "engine": "loop", "clients_per_round": 2}, changes or {})
        )
        module, seen = prepared.job.network.module.eval(), []
        first = next(layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d))
        first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].double()))
        module(prepared.job.federation.samples(np.arange(len(images)))[0])
        return seen[0], prepared.notices

    return received


def test_8_bit_images_and_floats_in_a_usual_range_reach_the_backbone_alike(received):
    for images, notice in [
        (IMAGES, None),
        (IMAGES / 255, "from 0 to 1,"),
        (IMAGES / 127.5 - 1, "from -1 to 1,"),
        (IMAGES * 1.0, "from 0 to 255,"),
    ]:
        pixels, notices = received(images)
        assert_close(pixels, torch.from_numpy(NORMALIZED))
        assert [notice in text and not isinstance(text, Caution) for text in notices] == [True] * bool(notice)


def test_floats_in_another_range_get_a_caution_until_the_range_is_set(received):
    pixels, [caution] = received(NORMALIZED)
    assert_close(pixels, torch.from_numpy(NORMALIZED))
    assert isinstance(caution, Caution)
    assert "set model.pixels: null" in caution
    for images, given in [(NORMALIZED, None), (IMAGES / 255 * 16, [0, 16])]:
        pixels, notices = received(images, {"model.pixels": given})
        assert_close(pixels, torch.from_numpy(NORMALIZED))
        assert notices == []


@pytest.mark.parametrize("model", ["timm"], indirect=True)
def test_timm_does_not_normalize_twice_nor_without_pretrained_weights(received):
    normalize = {"data.normalize": {"mean": MEAN.tolist(), "std": STD.tolist()}}
    assert_close(received(IMAGES, normalize)[0], torch.from_numpy(NORMALIZED))
    assert_close(received(IMAGES, {"model.pretrained": False})[0], torch.from_numpy(IMAGES / 127.5 - 1))


@pytest.mark.parametrize("model", ["timm"], indirect=True)
def test_timm_gives_grey_images_the_mean_of_the_channels_statistics(received):
    grey = IMAGES[:, :1]
    assert_close(received(grey)[0], torch.from_numpy((grey / 255 - MEAN.mean()) / STD.mean()))


def test_a_folder_of_release_1_resumes_with_the_images_as_it_had_them(model, tmp_path):
    np.savez(tmp_path / "images.npz", x=IMAGES / 255, y=np.arange(len(IMAGES)) % 2)
    data = {"source": tmp_path / "images.npz", "partition": {"name": "iid", "clients": 2}}
    experiment = small(data=data, model=model, engine="loop", clients_per_round=2)
    former = (
        {"model.pixels": None} if model["name"] == "timm" else {"model.pixels": [-1, 1], "model.chat": False}
    )
    former["data.scaling"] = "all_clients"

    def trained(folder, changes):
        return rayfl.run(experiment, tmp_path / folder, overrides={"rounds": 2} | changes, quiet=True)

    trained("old", former | {"rounds": 1})
    summary = json.loads((tmp_path / "old/summary.json").read_text())
    del summary["changed_defaults"], summary["built"]  # which release 1 did not write
    (tmp_path / "old/summary.json").write_text(json.dumps(summary))
    resumed = trained("old", {})
    assert any(notice.startswith("model.pixels stays") for notice in resumed.summary["notices"])
    assert resumed.fingerprint == trained("former", former).fingerprint != trained("new", {}).fingerprint

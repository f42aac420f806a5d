import pytest
import torch
from torchvision import models

import rayfl
from rayfl.models import MODELS
from tests.support import Simulation, assert_close, simulate, small

SQUEEZENET = "squeezenet1_1"


def model(backbone, **options):
    return {"name": "torchvision", "backbone": backbone, "pretrained": False} | options


@pytest.mark.slow
def test_a_backbone_trains_on_small_grey_images():
    simulation = simulate({"data.source.samples": 120}, model=model("shufflenet_v2_x0_5"), rounds=1)
    first = "body.0.conv1.0.weight"
    assert simulation.weights["head.weight"].shape == (4, 1024)
    assert simulation.weights[first].shape[1] == 1
    assert not simulation.weights[first].equal(simulation.job.initial[first])


@pytest.mark.parametrize(
    ("backbone", "shape", "side"),
    [
        ("resnet18", (1, 8, 8), None),
        ("mobilenet_v3_small", (5, 8, 12), None),
        (SQUEEZENET, (1, 8, 8), 32),
        (SQUEEZENET, (3, 40, 40), None),
        pytest.param("googlenet", (1, 8, 8), 32, marks=pytest.mark.slow),
        pytest.param("inception_v3", (1, 28, 28), 128, marks=pytest.mark.slow),
        pytest.param("vit_b_32", (1, 28, 28), 224, marks=pytest.mark.slow),
    ],
)
def test_images_are_scaled_only_if_the_network_cannot_take_them(backbone, shape, side):
    module = MODELS.parse(model(backbone)).build(shape, 7)
    assert getattr(module.body[0], "size", None) == side
    module.train()(torch.randn(2, *shape)).view(2, 7).sum().backward()
    assert [name for name, weight in module.named_parameters() if weight.grad is None] == []


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """A network, whose random weights torchvision finds in its cache as if they were the published ones."""

    def downloaded(name, **options):
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        path = tmp_path / "hub/checkpoints" / models.get_model_weights(name).DEFAULT.url.rpartition("/")[2]
        path.parent.mkdir(parents=True)
        torch.manual_seed(1)
        torch.save(models.get_model(name, **options).state_dict(), path)
        network = models.get_model(name, weights="DEFAULT").eval()
        network.fc = torch.nn.Identity()
        return network

    return downloaded


@pytest.mark.parametrize(
    ("backbone", "options"),
    [("resnet18", {}), pytest.param("googlenet", {"init_weights": True}, marks=pytest.mark.slow)],
)
def test_pretrained_weights_get_torchvisions_own_preprocessing(backbone, options, downloaded):
    theirs, images = downloaded(backbone, **options), torch.rand(2, 3, 32, 32)
    ours = MODELS.parse(model(backbone, pretrained=True, pixels=[-1, 1])).build((3, 32, 32), 4).eval()
    preprocess = models.get_model_weights(backbone).DEFAULT.transforms(crop_size=32, resize_size=32)
    features, expected = ours[:-1](2 * images - 1), theirs(preprocess(images))
    assert (features - expected).norm() < 1e-4 * expected.norm()


def test_a_grey_image_gives_the_features_of_three_equal_channels(downloaded):
    theirs, images = downloaded("resnet18"), torch.randn(2, 1, 16, 16)
    ours = MODELS.parse(model("resnet18", pretrained=True, pixels=None)).build((1, 16, 16), 4).eval()
    assert_close(ours.body(images), theirs(images.expand(-1, 3, -1, -1)))


def test_a_failed_download_says_how_to_do_without(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail)
    with pytest.raises(rayfl.InputError, match=r"no route.*model\.pretrained: false"):
        Simulation.of(small(model=model(SQUEEZENET, pretrained=True)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.backbone": "resnet81"}, "no classifier 'resnet81'. Did you mean 'resnet18'"),
        ({"model.backbone": "fcn_resnet50"}, "no classifier 'fcn_resnet50'"),
        ({"model.size": 4}, "cannot take images of 4x4 pixels"),
        ({"data.source.features": [12]}, "needs images"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message):
    with pytest.raises(rayfl.InputError, match=message):
        Simulation.of(small({"model": model(SQUEEZENET)}, changes))

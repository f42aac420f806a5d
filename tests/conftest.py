import gc
from contextlib import nullcontext
from functools import cache, partial
from itertools import count

import pytest
import torch
from hypothesis import settings

from rayfl.data.cache import cache_folder
from rayfl.launch import execute
from rayfl.report.terminal import Display
from rayfl.runner.backends import LocalBackend
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import STAND_IN, gpu_count
from rayfl.storage.folder import RunFolder
from tests.backbones import save_backbone

pytest.register_assert_rewrite("tests.support")
settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests run side by side, and threads that wait for each other's core crawl


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="use the stand-in device if there is no GPU")


def pytest_configure(config):
    if config.getoption("--stand-in") and not gpu_count():
        from rayfl.checking import stand_in

        stand_in.install()


def pytest_runtest_setup(item):
    gc.freeze()  # or every full collection would look through all of PyTorch's objects again
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("`make gpu-check` runs it")
    if item.get_closest_marker("counts") and not hasattr(torch, STAND_IN):
        pytest.skip("`make gpu-check` runs it")


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Even small samples go to a cache of the test's own, in many blocks. It gives the cache's folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for limit in (
        "unread.LEAST_CACHED_BYTES",
        "images.LEAST_CACHED_BYTES",
        "sources.npz.LEAST_STREAMED_BYTES",
    ):
        monkeypatch.setattr(f"rayfl.data.{limit}", 1)
    monkeypatch.setattr("rayfl.data.unread._BLOCK_BYTES", 1000)
    monkeypatch.setattr("rayfl.data.images._last_decoded", {})
    return cache_folder()


@pytest.fixture(scope="session")
def shared_ray():
    """One private Ray for all tests. Its resources are logical, so the tests need no GPU."""
    from rayfl.distributed.connection import private_ray

    with private_ray(num_cpus=8, num_gpus=1):
        yield


@pytest.fixture(scope="session")
def two_actors(shared_ray):
    from rayfl.distributed.backend import RayBackend
    from rayfl.runner.resources import ResourcePlan

    backend = RayBackend(ResourcePlan(actors=2, cpus=1, gpus=0))
    yield backend
    backend.close()


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """From `gpt2`, `llama`, `t5` or `vit` to the folder of a tiny model with random weights."""
    return cache(partial(save_backbone, tmp_path_factory.mktemp("backbones")))


@pytest.fixture
def run(tmp_path):
    """`rayfl.run` on a backend that is already up (default: in-process)."""
    numbers = count()

    def run(experiment, out=None, on=None):
        folder = RunFolder(out or tmp_path / f"run-{next(numbers)}")
        return execute(
            prepare(experiment), folder, lambda _: nullcontext(on or LocalBackend()), Display(True)
        )

    return run

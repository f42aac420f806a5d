import socket

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test here may download, or find a dataset that this machine happens to have."""

    def refuse(*arguments, **options):
        pytest.fail("the test tried to reach the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("RAYFL_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr("rayfl.data.sources.published.FashionMnist.system_folders", ())

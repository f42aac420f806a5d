import socket

import pytest

import rayfl
from rayfl.distributed.connection import connected


@pytest.mark.slow
@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "127.0.0.1"])
def test_an_address_with_no_ray_is_refused(address, shared_ray, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", None)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and does not listen
        address = address.format(port=ours.getsockname()[1])
        with pytest.raises(rayfl.InputError, match=f"cannot join Ray at {address}: "), connected(address):
            pytest.fail("it joined")

import os
import socket

import pytest

import rayfl
from rayfl.distributed import scratch
from rayfl.distributed.connection import connected
from rayfl.distributed.scratch import scratch_folder


@pytest.mark.skipif(os.name != "posix", reason="sockets in folders")
def test_a_long_temporary_directory_is_used_through_a_short_path_and_left_empty(tmp_path, monkeypatch):
    long = tmp_path / ("p q" * 40)
    long.mkdir()
    monkeypatch.setenv("RAY_TMPDIR", str(long))
    with scratch_folder() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / ("s" * 63)))
        assert folder.resolve().parent == long.resolve()
    assert not os.path.lexists(folder)
    assert not list(long.iterdir())


def test_no_room_for_it_is_refused(monkeypatch):
    monkeypatch.setattr(scratch, "_LEAST_FREE_BYTES", 10**18)
    with pytest.raises(rayfl.InputError, match="Set TMPDIR"), scratch_folder():
        pass


def test_a_ray_client_address_is_refused(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with pytest.raises(rayfl.InputError, match="ray job submit"), connected("ray://127.0.0.1:10001"):
        pass

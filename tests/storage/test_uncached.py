import errno
import os
import random

import pytest

from rayfl.storage.uncached import BLOCK_BYTES, UncachedWriter

needs_direct_writes = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs O_DIRECT")


def appended(path, first, sizes):
    """What the file should now hold."""
    parts = [random.Random(place).randbytes(size) for place, size in enumerate([first, *sizes])]
    path.write_bytes(parts[0])
    with path.open("ab") as file:
        writer = UncachedWriter(file)
        assert [writer.write(part) for part in parts[1:]] == sizes
        writer.flush()
    return b"".join(parts)


@pytest.mark.parametrize("first", [0, 31, BLOCK_BYTES])
@pytest.mark.parametrize("sizes", [[], [0, 5], [BLOCK_BYTES], [7, 3 * BLOCK_BYTES, 1], [800_001] * 12])
def test_the_file_gets_every_byte_in_order(tmp_path, first, sizes):
    assert appended(tmp_path / "file", first, sizes) == (tmp_path / "file").read_bytes()


@needs_direct_writes
def test_a_file_system_that_refuses_direct_writes_gets_the_same_bytes(tmp_path, monkeypatch):
    refused = []

    def refuse(path, flags):
        refused.append(flags & os.O_DIRECT)
        raise OSError(errno.EINVAL, "Invalid argument")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        expected = appended(tmp_path / "file", 31, [3 * BLOCK_BYTES])
    assert (tmp_path / "file").read_bytes() == expected
    assert refused == [os.O_DIRECT] * 2


@needs_direct_writes
@pytest.mark.parametrize("room", [BLOCK_BYTES, BLOCK_BYTES + 4096, BLOCK_BYTES + 5])
def test_a_block_that_does_not_fit_is_an_error(tmp_path, room):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            appended(tmp_path / "file", 0, [2 * BLOCK_BYTES])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

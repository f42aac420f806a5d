import pytest
import torch

from rayfl.storage.checkpoints import load_tensors, save_tensors
from rayfl.storage.files import atomically, write_text
from tests.support import assert_same_bits


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail_halfway():
        with atomically(tmp_path / "file") as scratch:
            scratch.write_text("half")
            raise OSError("the disk is full")

    write_text(tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"):
        fail_halfway()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_tensors_of_any_kind_come_back_exactly(tmp_path):
    base = torch.arange(6.0).view(2, 3)
    tensors = {"base": base, "same": base, "row": base[1], "turned": base.T, "empty": torch.ones(0, 2)}
    tensors |= {
        "flag": torch.tensor(True),
        "half": base.bfloat16(),
        "wide": torch.ones(1).expand(3),
        "one": base[:1, 1],
    }
    save_tensors(tmp_path / "file", tensors)
    assert_same_bits(load_tensors(tmp_path / "file"), tensors)

import gc
import weakref

import torch

from rayfl.distributed.transport import pack, unpack
from tests.support import assert_same_bits


def test_tensors_of_any_kind_arrive_exactly():
    base = torch.arange(6.0).view(2, 3)
    tensors = [base.T, base[1], base[:1, 1], base.bfloat16(), base > 2, torch.tensor(7), torch.ones(0, 2)]
    tensors += [torch.ones(1).expand(3), torch.tensor(2.0).expand(1), torch.ones(2, requires_grad=True)]
    tensors += [torch.arange(10_000.0).view(2, -1).T]  # large enough for a buffer of its own
    assert_same_bits(unpack(pack({"nested": tensors})), {"nested": tensors})


def test_a_view_travels_without_the_rest_of_its_storage():
    assert [buffer.nbytes for buffer in pack(torch.zeros(100, 5000)[3]).buffers] == [20_000]
    assert pack(torch.zeros(1000, 2)[3]).size < 200


def test_what_is_unpacked_goes_without_the_garbage_collector():
    gc.disable()
    try:
        tensor = weakref.ref(unpack(pack(torch.zeros(10_000))))
        assert tensor() is None
    finally:
        gc.enable()

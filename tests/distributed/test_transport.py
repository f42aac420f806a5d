import gc
import weakref

import pytest
import torch

from rayfl.core.uploads import Upload
from rayfl.distributed.client_actor import sum_of_packets
from rayfl.distributed.transport import pack, unpack
from rayfl.simulation.training import PartialSum
from tests.support import assert_same_bits


def test_tensors_of_any_kind_arrive_exactly():
    base = torch.arange(6.0).view(2, 3)
    tensors = [base.T, base[1], base[:1, 1], base.bfloat16(), base > 2, torch.tensor(7), torch.ones(0, 2)]
    tensors += [torch.ones(1).expand(3), torch.tensor(2.0).expand(1), torch.ones(2, requires_grad=True)]
    tensors += [torch.arange(10_000.0).view(2, -1).T]  # large enough for a buffer of its own
    assert_same_bits(unpack(pack({"nested": tensors})), {"nested": tensors})


def test_a_view_travels_without_the_rest_of_its_storage():
    assert [buffer.nbytes for buffer in pack(torch.zeros(100, 5000)[3]).buffers] == [20_000]
    assert pack(torch.zeros(1000, 2)[3]).size < 100


def test_what_is_unpacked_goes_without_the_garbage_collector():
    gc.disable()
    try:
        tensor = weakref.ref(unpack(pack(torch.zeros(10_000))))
        assert tensor() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("paths", [[""], ["0", "1"]])
def test_an_owned_sum_outlasts_its_packets(paths):
    def packet(client):
        part, ones = PartialSum(), {"w": torch.ones(5000)}
        part.totals.add(client, "all", Upload("mean", ones))
        part.totals.add(client, f"only {client}", Upload("mean", ones, weight=ones))
        part.totals.add(client, "each", Upload("each", ones))
        part.observations.add(client, f"only {client}", Upload("sum", ones))
        return pack(part)

    packets = [packet(client) for client in range(len(paths))]
    total = sum_of_packets(paths, packets).owned()
    for buffer in (buffer for one in packets for buffer in one.buffers):
        buffer[:] = 0
    found = total.totals.results({}), total.observations.results({}), total.totals.each["each"]
    tensors = [tensor for groups in found for group in groups.values() for tensor in group.values()]
    assert [tensor.mean().item() for tensor in tensors] == [1] * (1 + 3 * len(paths))

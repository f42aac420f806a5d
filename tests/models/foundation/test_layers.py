import copy
import pickle

import pytest
import torch
from torch import nn

from rayfl.models.foundation.frozen import freeze
from rayfl.models.foundation.layers import AdaptedLinear, LowRank, Mix, Mixed
from tests.support import assert_close, assert_same_bits


@pytest.fixture(params=[False, True], ids=["plain", "qkv"])
def layer(request):
    torch.manual_seed(0)
    mixed = Mixed(LowRank(5, 6, 2, qkv=request.param), Mix())
    mixed.add_local()
    return AdaptedLinear(nn.Linear(5, 6).requires_grad_(False), mixed, scale=2)


def trained(layer):
    for branch in (layer.adapter.shared, layer.adapter.local):
        nn.init.normal_(branch.up)
    return layer


def at(layer, share, u):
    layer.adapter.mix.share = share
    return layer(u)


U = torch.arange(60.0).cos().view(3, 4, 5)
SHARES = torch.tensor([0.1, 0.5, 1.0])


def test_fresh_adapters_leave_the_backbone_exactly_as_it_is(layer):
    for share in (0.0, 0.3, 1.0, SHARES):
        assert_same_bits(at(layer, share, U), layer.base(U))
    assert 0.3 < layer.adapter.local.down.abs().max() <= 5**-0.5
    assert not layer.adapter.local.down.equal(layer.adapter.shared.down)


def test_the_ends_of_the_mix_are_each_adapter_alone(layer):
    mixed = trained(layer).adapter
    for share, branch in ((0.0, mixed.shared), (1.0, mixed.local)):
        assert_same_bits(at(layer, share, U), layer.base(U) + 2 * branch(U))
        assert_same_bits(at(layer, torch.full((3,), share), U), at(layer, share, U))
    mixed.local.load_state_dict(mixed.shared.state_dict())
    assert_close(at(layer, SHARES, U), at(layer, 0.0, U), 1e-6)


def test_it_is_a_dense_layer_whose_weight_mixes_the_products(layer):
    shared, local = (up @ down for down, up in (b.factors() for b in trained(layer).adapter.children()))
    batch = at(layer, SHARES, U)
    for row, share in enumerate(SHARES.tolist()):
        weight = layer.base.weight + 2 * ((1 - share) * shared + share * local)
        assert_close(batch[row], U[row] @ weight.T + layer.base.bias, 1e-5)
        assert_close(batch[row], at(layer, share, U[row : row + 1])[0], 1e-5)
    assert (shared[2:4] == 0).all() == (len(layer.adapter.shared.up) == 2)  # the keys are left alone


def test_each_beam_takes_its_samples_share(layer):
    beams = at(trained(layer), SHARES, U.repeat_interleave(2, 0))
    assert_close(beams, at(layer, SHARES, U).repeat_interleave(2, 0))


def test_the_frozen_branch_passes_gradients_on_unless_it_is_detached(layer):
    trained(layer).adapter.shared.requires_grad_(False)

    def gradient():
        u = U.clone().requires_grad_()
        return torch.autograd.grad(at(layer, 0.25, u).sum(), u)[0][0, 0]

    whole = gradient()
    layer.adapter.mix.detaches = True
    down, up = layer.adapter.shared.factors()
    assert_close(whole - gradient(), 2 * 0.75 * (up @ down).sum(0))


def test_a_frozen_weight_is_shared_by_copies_and_travels_outside_the_pickle():
    module = nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 50)).bfloat16()
    module[1].weight = module[0].weight
    freeze(module)
    buffers = []
    stream = pickle.dumps(module, 5, buffer_callback=buffers.append)
    assert len(stream) < module[0].weight.nbytes
    for other in (copy.deepcopy(module), pickle.loads(stream, buffers=buffers)):
        assert other[0].weight is other[1].weight is not module[0].weight
        assert other[0].weight.data_ptr() == module[0].weight.data_ptr()
        assert (other[0].weight.dtype, other[0].weight.requires_grad) == (torch.bfloat16, False)

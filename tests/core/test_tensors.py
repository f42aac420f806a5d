import pytest
import torch

from rayfl.core.tensors import Layout, Role, digest, first_not_finite, flatten, unflatten
from tests.support import assert_same_bits


def test_a_submodule_is_not_mistaken_for_one_whose_name_starts_alike():
    layout = Layout(dict.fromkeys(["body.1.weight", "body.10.weight"], Role.PARAMETER), {})
    assert layout.select("body.1") == ("body.1.weight",)


def test_a_state_survives_flattening():
    state = {"control": {"body.0/w": torch.ones(2)}, "mean": torch.zeros(3), "visits": 2}
    assert_same_bits(unflatten(flatten(state)), state | {"visits": torch.tensor(2)})


@pytest.mark.parametrize("state", [{"a/b": 1}, {1: 1}, {"a": [1]}, {"a": {"b": {"c": 1}}}, {"a": {0: 1}}])
def test_a_state_that_would_come_back_changed_is_refused(state):
    with pytest.raises(TypeError, match="state"):
        flatten(state)


def test_a_large_sum_is_not_mistaken_for_an_infinity():
    large = {"large": torch.full((2,), 3e38), "count": torch.tensor(1)}
    assert first_not_finite(large) is None
    assert first_not_finite(large | {"bad": torch.tensor([1, -torch.inf])}) == "bad"


def test_a_digest_sees_names_types_shapes_and_values_but_not_order_or_strides():
    a, b = torch.zeros(2, 2), torch.arange(4.0).view(2, 2)
    others = [{"a": a}, {"b": a}, {"a": a.int()}, {"a": a.view(4)}, {"a": b}, {"a": b.T}]
    assert len(set(map(digest, others))) == len(others)
    assert digest({"a": a, "b": b}) == digest({"b": b.T.contiguous().T, "a": a})

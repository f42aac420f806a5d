import pytest

import rayfl
from rayfl.models import size_limit
from rayfl.runner.preparation import prepare
from tests.support import MLP, small


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"name": "mlp", "hidden": [10**6, 10**6]}}, r"model: the weights would take 3,725\.4 GB"),
        ({"model": {"name": "mlp", "hidden": [10**18, 10**18]}}, "model: the weights would take"),
        ({"model.channels": [10**6, 10**6]}, "model: the weights would take"),
        ({"model": {"name": "timm", "size": 10**6}}, "model.size: 9 images would take"),
        ({"personalize": {"name": "lora", "rank": 10**12}}, "personalize.lora.rank: the weights would take"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(changes, message):
    with pytest.raises(rayfl.InputError, match=message):
        prepare(small(changes))


def test_the_limit_is_a_quarter_of_the_memory(monkeypatch):
    size = 4 * (36 * 12 + 12 + 12 * 4 + 4)
    monkeypatch.setattr(size_limit, "usable_memory", lambda: 4 * size)
    assert sum(weight.nbytes for weight in prepare(small(MLP)).job.initial.values()) == size
    monkeypatch.setattr(size_limit, "usable_memory", lambda: 4 * size - 1)
    with pytest.raises(rayfl.InputError, match="a quarter of the memory"):
        prepare(small(MLP))

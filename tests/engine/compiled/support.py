from contextlib import contextmanager
from unittest.mock import patch

import torch

from rayfl.engine.compiled.slots import Slots
from rayfl.engine.compiled.support import unsupported_reason
from tests.engine.support import IMAGE, Bench, assert_alike


def bench_of(model, shape=IMAGE, **options):
    return Bench(model, shape, dtype=torch.float32, **options)


def reason_of(bench):
    return unsupported_reason(bench.network, bench.federation)


@contextmanager
def counted_calls():
    """A mock that counts the calls of the kernels."""
    with patch.object(Slots, "bind", autospec=True, side_effect=Slots.bind) as run:
        yield run


def agreed(bench, method=lambda client: client.fit(), tolerance=5e-5):
    """The compiled engine's clients, which must have trained in kernels, and to the loop engine's end."""
    with counted_calls() as calls:
        compiled = bench.run("compiled", method)
    assert calls.called
    assert_alike(compiled, bench.run("loop", method), tolerance)
    assert any(map(bench.changed, compiled))
    return compiled

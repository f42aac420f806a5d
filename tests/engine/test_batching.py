import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rayfl.engine.batching import epoch, padded


@given(samples=st.integers(0, 40), batch_size=st.integers(1, 12))
def test_an_epoch_has_every_row_once_and_no_stray_single_sample(samples, batch_size):
    rows = np.arange(100, 100 + samples)
    batches = epoch(rows, batch_size, 2, np.random.default_rng(0))
    sizes = [len(batch.rows) for batch in batches]
    assert sorted(row for batch in batches for row in batch.rows) == rows.tolist()
    assert [batch.uniform.shape for batch in batches] == [(size, 2) for size in sizes]
    assert set(sizes[:-1]) <= {batch_size}
    assert max(sizes, default=0) <= batch_size + 1
    assert 1 not in sizes or 1 in (samples, batch_size)


def test_padding_repeats_a_clients_own_rows_with_their_augmentation():
    random = np.random.default_rng(0)
    [short], [long] = epoch(np.arange(2), 8, 1, random), epoch(np.arange(10, 15), 8, 1, random)
    both = padded([short, long])
    assert both.rows.tolist() == [*short.rows[[0, 1, 0, 1, 0]], *long.rows]
    assert both.uniform.tolist() == [*short.uniform[[0, 1, 0, 1, 0]].tolist(), *long.uniform.tolist()]

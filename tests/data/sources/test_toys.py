import numpy as np
import pytest

from tests.data.support import build, counts, rows, whole


def test_digits_span_eight_bits():
    federation = build("digits")
    assert (federation.x.shape, federation.x.max()) == ((1797, 1, 8, 8), 255)
    assert federation.classes == tuple("0123456789")


def test_synthetic_classes_are_balanced_and_apart():
    federation = whole({"name": "synthetic", "samples": 900, "features": [4, 50], "classes": 3})
    assert (federation.x.shape, counts(federation, "train").tolist()) == ((900, 4, 50), [[300] * 3])
    assert np.linalg.norm(federation.x[federation.y == 0].mean(axis=0)) == pytest.approx(3, abs=0.5)


def test_the_clusters_lie_where_the_paper_draws_them():
    federation = whole({"name": "fedpews_clusters", "samples": 3200})
    assert [counts(federation, split).tolist() for split in ("train", "test")] == [[[800] * 4], [[200] * 4]]
    x, y, xx, yy, xy = federation.x.T
    np.testing.assert_allclose([xx, yy, xy], [x * x, y * y, x * y], rtol=1e-5)
    centres = [
        [(-4, 4), (-2, 2), (4, 4), (6, 2)],
        [(-3, 3), (-1, 1), (5, 3), (7, 1)],
        [(-4, -4), (-2, -6), (4, -4), (6, -6)],
        [(-3, -5), (-1, -7), (5, -5), (7, -7)],
    ]
    distances = np.linalg.norm(federation.x[:, None, :2] - np.reshape(centres, (16, 2)), axis=2)
    nearest = distances.argmin(axis=1)
    assert (nearest // 4 == federation.y).mean() > 0.99
    np.testing.assert_allclose(
        np.cov(federation.x[nearest == 2, :2].T), [[0.08, 0.07], [0.07, 0.08]], atol=0.02
    )
    assert len(np.unique(federation.x, axis=0)) == 4000


def test_the_clusters_are_standardized_by_the_training_rows():
    federation = whole({"name": "fedpews_clusters", "samples": 64, "standardize": True})
    x = federation.x[rows(federation, "train")]
    np.testing.assert_allclose([x.mean(axis=0), x.std(axis=0)], [[0] * 5, [1] * 5], atol=1e-5)

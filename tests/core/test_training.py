import pytest

from rayfl.core.training import Training


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (None, [1, 1, 1]),
        ({"name": "cosine", "final": 0.2}, [1, 0.8, 0.4]),
        ({"name": "exponential", "decay": 0.5}, [1, 0.5, 0.25]),
        ({"name": "steps", "after": [2]}, [1, 1, 0.1]),
    ],
)
def test_the_rate_in_each_round(schedule, factors):
    training = Training(lr=2, schedule=schedule)
    assert [training.in_round(round, 3).lr / 2 for round in (1, 2, 3)] == pytest.approx(factors)

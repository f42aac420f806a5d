import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rayfl.simulation.participation import sample_participants
from rayfl.simulation.plan import Tree, form_cohorts

sizes = st.lists(st.integers(1, 50), min_size=1, max_size=40).map(np.array)


def test_participants_are_a_uniform_sample_of_the_eligible_that_follows_the_seed():
    eligible = np.arange(0, 20, 2)
    rounds = np.array([sample_participants(eligible, 3, 0, round) for round in range(1000)])
    clients, visits = np.unique(rounds, return_counts=True)
    assert (np.diff(rounds) > 0).all()
    assert clients.tolist() == eligible.tolist()
    assert np.abs(visits - 300).max() < 50
    assert (rounds[:9] != [sample_participants(eligible, 3, 1, round) for round in range(9)]).any()


@given(sizes=sizes, cohort_size=st.integers(1, 9))
def test_cohorts_are_few_even_and_of_like_clients(sizes, cohort_size):
    cohorts = form_cohorts(np.arange(len(sizes)) + 100, sizes, cohort_size)
    members, lengths = np.concatenate(cohorts) - 100, list(map(len, cohorts))
    assert sorted(members) == list(range(len(sizes)))
    assert (np.diff(sizes[members]) <= 0).all()
    assert len(cohorts) == -(-len(sizes) // cohort_size)
    assert max(lengths) <= min(cohort_size, min(lengths) + 1)


@given(sizes=sizes, depth=st.integers(0, 6))
def test_the_order_of_a_sum_does_not_depend_on_the_cut(sizes, depth):
    def written(tree):
        return tree.fold(lambda leaf: leaf.clients, lambda left, right: [left, right])

    tree = Tree({(client,): size for client, size in enumerate(sizes)})
    parts = map(written, tree.cut(depth))
    assert tree.fold(lambda _: next(parts), lambda left, right: [left, right], depth) == written(tree)
    assert sorted(tree.clients) == list(range(len(sizes)))

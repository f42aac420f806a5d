import pytest

import rayfl
from rayfl.algorithms.ditto import Ditto
from tests.support import MLP, simulate, small


def test_a_method_has_the_hooks_that_it_defines_or_inherits():
    class Adapting:
        def localize(self, client):
            client.fit()

    class Mixed(Adapting, rayfl.FedAvg):
        pass

    class Shadowed(rayfl.FedAvg, Adapting):
        pass

    class SwitchedOff(Ditto):
        localize = rayfl.Algorithm.localize

    methods = [rayfl.FedAvg(), Ditto(), Mixed(), Shadowed(), SwitchedOff()]
    assert [method.has_hook("localize") for method in methods] == [False, True, True, False, False]
    assert [method.has_hook("prepare") for method in methods] == [False, True, False, False, True]


def test_a_wrapper_answers_for_the_hooks_that_it_passes_on(run):
    class Wrapper(rayfl.FedAvg):
        def has_hook(self, name):
            return rayfl.FedAvg().has_hook(name)

        def conclude(self, client):
            raise AssertionError("the wrapped algorithm has no closing phase")

    assert run(small(MLP, algorithm=Wrapper())).fingerprint == run(small(MLP)).fingerprint


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("mu = 0.5", rayfl.InputError, "needs a type annotation.*mu = 0.5"),
        ("weighting = 'uniform'", rayfl.InputError, "needs a type annotation.*weighting"),
        ("private = ('head')", rayfl.InputError, r'must be a tuple. Write \("head",\)'),
        ("def prepare(self, model): model.group('g', 'head')", rayfl.InputError, "not their names"),
        ("def train(self, client): client.send_sum('n', 1)", TypeError, "send_sum takes a dict of tensors"),
    ],
)
def test_a_slip_in_a_method_is_named(body, error, message, tmp_path):
    (tmp_path / "own.py").write_text(f"import rayfl\nclass Own(rayfl.FedAvg):\n    {body}\n")
    with pytest.raises(error, match=message):
        simulate(MLP, algorithm=f"{tmp_path}/own.py:Own")


def test_a_number_may_stand_for_a_tensor_in_an_upload():
    class Reporting(rayfl.FedAvg):
        def train(self, client):
            client.send_mean("report", {"loss": client.fit()}, client.samples)

        def update(self, server):
            server.log["reported"] = server.received["report"]["loss"]

    [row] = simulate(MLP, algorithm=Reporting(), rounds=1).log
    assert row["reported"] == pytest.approx(row["train_loss"])

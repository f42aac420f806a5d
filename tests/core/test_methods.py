import rayfl
from rayfl.algorithms.ditto import Ditto
from tests.support import MLP, small


def test_a_method_has_the_hooks_that_it_defines_or_inherits():
    class Adapting:
        def localize(self, client):
            client.fit()

    class Mixed(Adapting, rayfl.FedAvg):
        pass

    class Shadowed(rayfl.FedAvg, Adapting):
        pass

    methods = [rayfl.FedAvg(), Ditto(), Mixed(), Shadowed()]
    assert [method.has_hook("localize") for method in methods] == [False, True, True, False]
    assert [method.has_hook("prepare") for method in methods] == [False, True, False, False]


def test_a_wrapper_answers_for_the_hooks_that_it_passes_on(run):
    class Wrapper(rayfl.FedAvg):
        def has_hook(self, name):
            return rayfl.FedAvg().has_hook(name)

        def conclude(self, client):
            raise AssertionError("the wrapped algorithm has no closing phase")

    assert run(small(MLP, algorithm=Wrapper())).fingerprint == run(small(MLP)).fingerprint

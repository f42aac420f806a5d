import sys

import pytest

import rayfl
from rayfl.config.schema import Runtime
from rayfl.core.machine import USABLE_MEMORY
from rayfl.runner.backends import needs_of
from rayfl.runner.footprint import Footprint
from rayfl.runner.preparation import prepare
from rayfl.runner.resources import Needs, ResourcePlan, plan_resources
from tests.support import MLP, small

LAPTOP = [{"CPU": 2, "memory": 6e9, "object_store_memory": 2e9}]
ONE_GPU = [{"CPU": 8, "GPU": 1}]
HEAD_AND_GPUS = [{"CPU": 16}, {"CPU": 2, "GPU": 1}, {"CPU": 2, "GPU": 1}]


@pytest.mark.parametrize(
    ("nodes", "runtime", "threads", "useful", "plan"),
    [
        (LAPTOP, {}, 1, 9, (2, 1, 0)),
        (LAPTOP, {}, 1, 1, (1, 1, 0)),
        (LAPTOP, {}, 2, 9, (1, 2, 0)),
        (LAPTOP, {"actors": 5}, 1, 1, (5, 0.3333, 0)),
        ([{"CPU": 3}, {"CPU": 3}, {}], {}, 2, 9, (2, 2, 0)),
        (ONE_GPU, {}, 1, 3, (3, 1, 0.3333)),
        (ONE_GPU, {"gpus_per_actor": 0}, 1, 99, (8, 1, 0)),
        (ONE_GPU, {"gpus_per_actor": 0.25}, 1, 99, (4, 1, 0.25)),
        (ONE_GPU, {"gpus_per_actor": 0.1, "actors": 10}, 1, 99, (10, 0.5, 0.1)),
        (HEAD_AND_GPUS, {}, 1, 99, (4, 1, 0.5)),
        (HEAD_AND_GPUS, {"actors": 5}, 1, 99, (5, 0.5, 0.3333)),
        (HEAD_AND_GPUS, {"gpus_per_actor": 0.6}, 1, 99, (2, 1, 0.6)),
    ],
)
def test_plans(nodes, runtime, threads, useful, plan):
    assert plan_resources(Runtime(**runtime), Needs(threads, useful, 200e6), nodes) == ResourcePlan(*plan)


@pytest.mark.parametrize(
    ("nodes", "runtime", "threads", "message"),
    [
        (LAPTOP, {}, 4, "engine.threads is 4, but the largest node has 2 CPUs"),
        (LAPTOP, {"gpus_per_actor": 0.25}, 1, "gpus_per_actor is 0.25, but Ray finds no GPU"),
        (LAPTOP, {"actors": 500}, 1, "500 actors the run needs about 100.0 GB of memory, but Ray has 8.0 GB"),
        (HEAD_AND_GPUS, {"actors": 3, "gpus_per_actor": 0.6}, 1, "3 actors .* 2 GPUs, which hold 2"),
    ],
)
def test_a_plan_that_cannot_fit_gives_the_need_and_the_supply(nodes, runtime, threads, message):
    with pytest.raises(rayfl.InputError, match=message):
        plan_resources(Runtime(**runtime), Needs(threads, 9, 200e6), nodes)


def test_fewer_actors_start_where_memory_is_short():
    node = [{"CPU": 16, "memory": 6e9, "object_store_memory": 2e9}]
    assert plan_resources(Runtime(), Needs(1, 99, 2e9, other_bytes=1e9), node).actors == 3
    assert plan_resources(Runtime(), Needs(1, 99, 2e9), [{"memory": 128e9}, *node]).actors == 4
    gpus = [{"CPU": 64, "GPU": 2}]
    assert [plan_resources(Runtime(), Needs(1, 99, size), gpus).actors for size in (4e8, 15e9)] == [8, 2]


def test_a_node_has_no_more_memory_than_its_processes_may_use():
    pod = {"CPU": 16, "memory": 8e9, "object_store_memory": 2.4e9}  # the first includes the second
    assert plan_resources(Runtime(), Needs(1, 99, 2e9), [pod]).actors == 5
    assert plan_resources(Runtime(), Needs(1, 99, 2e9), [pod | {USABLE_MEMORY: 8e9}]).actors == 4


def default_actors(nodes=2, **settings):
    data = {
        "source": {"name": "synthetic", "samples": 20_000, "features": 784},
        "partition": {"clients": 200},
    }
    prepared = prepare(
        small(MLP, {"data": data, "clients_per_round": 100, "rounds": 99, "engine": "compiled"}, settings)
    )
    return plan_resources(
        Runtime(), needs_of(prepared, Footprint.of(prepared)), [{"CPU": 1000}] * nodes
    ).actors


def test_the_default_pool_grows_with_the_root_of_a_rounds_work():
    wide = {"model.hidden": [2000]}
    light, heavy, heavier = (
        default_actors(),
        default_actors(**wide),
        default_actors(**wide, **{"train.epochs": 4}),
    )
    assert 1 < light < heavy < heavier < 100
    assert heavier == pytest.approx(2 * heavy, abs=2)
    assert default_actors(**wide, **{"train.epochs": 1000}) == 100  # one for each participant
    assert default_actors(rounds=3) == 1  # it ends before a second actor could be of use


@pytest.mark.skipif(sys.platform != "linux", reason="other systems call their actors through Ray")
def test_one_machine_gets_a_larger_pool_since_its_calls_are_quicker():
    wide = {"model.hidden": [2000]}
    assert default_actors(nodes=1, **wide) > default_actors(nodes=2, **wide)


def test_one_actor_fills_a_gpu_with_its_cohorts():
    plan = plan_resources(Runtime(), Needs(1, 99, 4e8, fills_a_gpu=True), [{"CPU": 64, "GPU": 2}])
    assert (plan.actors, plan.gpus) == (2, 1)


@pytest.mark.parametrize(("share", "size"), [(None, 100), (0.25, 100), (0.05, 29), (1, 200)])
def test_a_gpus_cohorts_follow_the_model_and_the_share(share, size):
    """A client takes 19 MB, so a quarter of 12 GB holds 157, and a twentieth 31."""
    data = {"source": {"name": "synthetic", "samples": 2000, "features": 784}, "partition": {"clients": 200}}
    changes = {
        "data": data,
        "model": {"name": "mlp", "hidden": [1000]},
        "engine": "auto",
        "clients_per_round": 200,
    }
    job = prepare(small(changes, {"runtime.gpus_per_actor": share}), finds_gpu=lambda _: True).job
    assert (job.engine.name, job.cohort_size) == ("cohort", size)

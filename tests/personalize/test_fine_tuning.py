import pytest
import torch

from rayfl.core.tensors import as_vector
from rayfl.personalize.lss_ft import squared_volume
from tests.sequences import SEQUENCES
from tests.support import MLP, assert_close, assert_same_bits


def distance(weights, start, names):
    return float(as_vector({name: weights[name] - start[name] for name in names}).norm())


@pytest.mark.parametrize("engine", ["compiled", "cohort", "loop"])
@pytest.mark.parametrize(
    "method",
    [
        {"name": "proximal_ft", "mu": 0},
        {"name": "sparse_ft", "sparsity": 0},
        {"name": "soup_ft", "models": 1},
        {"name": "lp_ft", "lp_epochs": 0},
        {"name": "lss_ft", "vertices": 0, "affinity": 0},
        {"name": "adapt"},
    ],
    ids=lambda method: method["name"],
)
def test_reductions_to_ft(method, engine, personalized):
    ours, ft = (personalized(m, {"engine.name": engine})[0] for m in (method, {"name": "ft"}))
    assert_same_bits(ours.weights, ft.weights)


def test_lp_ft_with_no_tuning_is_lp_which_leaves_the_body_alone(personalized):
    probed, start = personalized({"name": "lp"})
    assert_same_bits(personalized({"name": "lp_ft", "lp_epochs": 3})[0].weights, probed.weights)
    body = probed.layout.select("body")
    assert_same_bits([probed.weights[name] for name in body], [start[name] for name in body])
    assert distance(probed.weights, start, ["head.weight"]) > 0


@pytest.mark.parametrize(("name", "updates"), [("lp", True), ("ft", False)])
def test_the_switch_for_batchnorm_statistics(name, updates, personalized):
    client, start = personalized({"name": name, "update_statistics": updates})
    assert (distance(client.weights, start, ["body.1.running_mean"]) > 0) == updates


@pytest.mark.parametrize(
    ("name", "weak", "strong"),
    [("proximal_ft", {"mu": 0}, {"mu": 5}), ("lss_ft", {"affinity": 0}, {"affinity": 2})],
)
def test_a_pull_keeps_the_model_near_the_start(name, weak, strong, personalized):
    results = [personalized({"name": name, "epochs": 10} | options, MLP) for options in (weak, strong)]
    free, held = (distance(client.weights, start, start) for client, start in results)
    assert held < free / 2


@pytest.mark.parametrize("saliency", ["snip", "gradient", "magnitude", "random"])
def test_sparse_ft_freezes_exactly_its_share(saliency, personalized):
    method = {"name": "sparse_ft", "sparsity": 0.7, "saliency": saliency, "weight_decay": 0.1}
    client, start = personalized(method)
    weights = {name: start[name] for name in ("body.0.weight", "body.5.weight", "head.weight")}
    frozen = as_vector({name: client.weights[name] for name in weights}) == as_vector(weights)
    assert (len(frozen), frozen.sum()) == (516, 361)
    assert (client.weights["body.1.weight"] != start["body.1.weight"]).all()

    client.load(start)
    gradient = as_vector(client.gradient(*weights))
    scores = {"snip": gradient * as_vector(weights), "gradient": gradient, "magnitude": as_vector(weights)}
    if saliency in scores:
        assert scores[saliency].abs()[frozen].max() <= scores[saliency].abs()[~frozen].min()


def test_sparse_ft_ranks_an_lstms_matrices_too(personalized):
    client, start = personalized({"name": "sparse_ft", "sparsity": 1}, SEQUENCES["classification"])
    changed = {name for name, tensor in start.items() if not torch.equal(client.weights[name], tensor)}
    assert changed == {"lstm.bias_ih_l0", "lstm.bias_hh_l0", "head.bias"}


def test_a_soup_is_the_mean_of_runs_that_differ_only_in_batch_order(personalized):
    ft, soup = (personalized({"name": name}, MLP)[0] for name in ("ft", "soup_ft"))
    assert soup.steps == 3 * ft.steps
    assert distance(soup.weights, ft.weights, ft.weights) > 1e-3
    whole = [personalized({"name": name, "batch_size": 1000}, MLP)[0] for name in ("ft", "soup_ft")]
    assert_close(whole[0].weights, whole[1].weights)


@pytest.mark.parametrize(("vertices", "expected"), [([[1, 1], [4, 5]], 25), ([[0, 0], [3, 0], [0, 4]], 36)])
def test_squared_volume(vertices, expected):
    assert squared_volume(torch.tensor(vertices, dtype=torch.float32)) == pytest.approx(expected)


def test_lss_diversity_pushes_a_new_vertex_away_from_the_first(personalized):
    first = personalized({"name": "lss_ft", "vertices": 0}, MLP)[0].weights
    near, far = (
        personalized({"name": "lss_ft", "vertices": 1, "diversity": d}, MLP)[0].weights for d in (0, 100)
    )
    assert distance(far, first, first) > 2 * distance(near, first, first) > 0


def test_flooding_holds_the_loss_near_its_level(personalized):
    def final_loss(flooding):
        method = {
            "name": "ft",
            "epochs": 150,
            "batch_size": 1000,
            "lr": 0.05,
            "momentum": 0,
            "flooding": flooding,
        }
        output, y = personalized(method, MLP)[0].outputs()
        return float(torch.nn.functional.cross_entropy(output.logits, y))

    assert final_loss(0.5) == pytest.approx(0.5, abs=0.03)
    assert final_loss(None) < 0.2

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import rayfl
from rayfl.data.building import build_federation
from rayfl.data.federation import JACKKNIFE_BLOCKS
from rayfl.evaluation.jackknife import standard_error, without_each_block
from tests.support import MLP, SMALL, small


def test_the_error_of_a_mean_is_the_textbooks():
    random, errors = np.random.default_rng(0), []
    for _ in range(300):
        right, blocks = torch.tensor(random.random(200) < 0.8), random.integers(JACKKNIFE_BLOCKS, size=200)
        errors.append(standard_error(without_each_block(lambda output, y: output, right, right, blocks)))
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(np.sqrt(0.8 * 0.2 / 200), rel=0.04)


@pytest.mark.parametrize("samples", [None, 60], ids=["all test rows are dealt", "some are"])
@pytest.mark.parametrize("personalize", [None, "ft"])
def test_each_replicate_is_the_score_without_its_block(tmp_path, samples, personalize):
    random = np.random.default_rng(0)
    x = random.normal(size=(700, 4)).astype(np.float32)
    y = (x[:, 0] + random.normal(size=700) > 0).astype(int)
    np.savez(tmp_path / "all.npz", x=x, y=y, part=["train"] * 400 + ["test"] * 300)
    data = {"source": tmp_path / "all.npz", "split": "part", "partition": {"clients": 5, "samples": samples}}
    changes = {"data": data, "task.metrics": ["accuracy", "auroc"], "personalize": personalize}
    result = rayfl.run(SMALL | MLP, tmp_path / "run", overrides=changes, quiet=True)
    federation, label = build_federation(small(changes).data), personalize or "fedavg"

    def scored(rows, model):
        with torch.no_grad():
            logits = model(federation.samples(rows)[0]).double().numpy()
        return np.column_stack(
            [logits[:, 1] - logits[:, 0], federation.y[rows], federation.jackknife_block[rows]]
        )

    def accuracy(rows):
        return np.mean((rows[:, 0] > 0) == rows[:, 1])

    def auroc(rows):
        return roc_auc_score(rows[:, 1], rows[:, 0])

    own = [scored(federation.splits["test"].of(c), result.model(c, label)) for c in range(5)]
    central = scored(federation.central, result.model())
    stored = {
        (row["method"], row["metric"]): row["replicates"] for row in result.table("jackknife").to_pylist()
    }
    for block in range(JACKKNIFE_BLOCKS):
        *left, of_central = (rows[rows[:, 2] != block] for rows in (*own, central))
        expected = {
            (label, "local"): np.mean(list(map(accuracy, left))),
            (label, "auroc"): np.mean(list(map(auroc, left))),
            (label, "pooled"): accuracy(np.concatenate(left)),
            (label, "pooled_auroc"): auroc(np.concatenate(left)),
            ("fedavg", "central"): accuracy(of_central),
            ("fedavg", "central_auroc"): auroc(of_central),
        }
        assert {key: stored[key][block] for key in expected} == pytest.approx(expected)
    assert result.summary["test_errors"][label]["local"] == standard_error(stored[label, "local"])


def test_a_row_and_its_group_have_one_block_under_any_partition():
    source = {
        "x": np.arange(300, dtype=np.float32)[:, None],
        "y": np.arange(300) % 2,
        "of": np.arange(300) // 3,
    }
    blocks = set()
    for redraw in (None, 1):
        federation = build_federation(
            small({"data": {"source": source, "group": "of", "redraw": redraw}}).data
        )
        blocks |= set(zip(federation.x[:, 0] // 3, federation.jackknife_block, strict=True))
    assert len(blocks) == 100

"""The tasks' metrics, against scikit-learn's and against plain PyTorch."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

from rayfl.core.packing import IGNORED
from rayfl.models.inputs import Inputs
from rayfl.models.tasks import TASKS
from rayfl.models.tasks.base import Labels


def task_for(settings, y, shape, names=()):
    task = TASKS.parse(settings)
    inputs = Inputs(np.full((len(y), 2), 0.5, np.float32))
    encoded, _ = task.encode_labels(Labels(y, names, np.arange(len(y)), inputs))
    task.prepare(torch.from_numpy(encoded))
    assert task.accept_output(shape, len(names)) is None
    return task, torch.from_numpy(encoded)


def value(task, name, output, y):
    return float(torch.as_tensor(getattr(task, name)(output, y)).double().mean())


def draws(*shape):
    """Rounded, so that some are tied."""
    return np.random.default_rng(len(shape)).normal(size=shape).round(1).astype(np.float32) + 0.01


@pytest.mark.parametrize("has_one_logit", [False, True])
@pytest.mark.parametrize("positive", [0, 1])
def test_two_classes(has_one_logit, positive):
    score, y = draws(200), np.random.default_rng(5).binomial(1, 0.3, 200)
    output = torch.tensor(score[:, None] if has_one_logit else np.stack([0 * score, score], 1))
    settings = {"name": "classification", "positive": "ab"[positive]}
    task, labels = task_for(settings, y, output.shape[1:], ("a", "b"))
    expected = {
        "accuracy": metrics.accuracy_score(y, score > 0),
        "auroc": metrics.roc_auc_score(y, score),
        "auprc": metrics.average_precision_score(y == positive, score if positive else -score),
        "recall": metrics.recall_score(y, score > 0, pos_label=positive),
        "specificity": metrics.recall_score(y, score > 0, pos_label=1 - positive),
        "losses": metrics.log_loss(y, torch.tensor(score).double().sigmoid()),
    }
    assert {name: value(task, name, output, labels) for name in expected} == pytest.approx(expected, rel=1e-5)


def test_balanced_weights_give_each_class_the_same_share_of_the_loss():
    y, output = np.repeat([0, 1, 2], [70, 20, 10]), torch.tensor(draws(100, 3))
    task, labels = task_for({"name": "classification", "class_weights": "balanced"}, y, (3,), ("a", "b", "c"))
    by_class = [functional.cross_entropy(output[y == k], labels[y == k]) for k in range(3)]
    assert value(task, "losses", output, labels) == pytest.approx(np.mean(by_class), rel=1e-5)


def test_several_labels():
    score, y = draws(200, 4), np.random.default_rng(5).binomial(1, 0.3, (200, 4)).astype(np.float32)
    task, labels = task_for("multilabel", y, (4,))
    expected = {
        "accuracy": 1 - metrics.hamming_loss(y, score > 0),
        "exact_match": metrics.accuracy_score(y, score > 0),
        "f1": metrics.f1_score(y, score > 0, average="macro"),
        "recall": metrics.recall_score(y, score > 0, average="macro"),
        "specificity": metrics.recall_score(1 - y, score <= 0, average="macro"),
        "auroc": metrics.roc_auc_score(y, score),
        "auprc": metrics.average_precision_score(y, score),
    }
    assert {name: value(task, name, torch.tensor(score), labels) for name in expected} == pytest.approx(
        expected
    )


def test_several_numbers():
    y = (np.random.default_rng(5).normal(size=(200, 2)) * [1, 100] + [5, -3]).astype(np.float32)
    task, labels = task_for("regression", y, (2,))
    predicted = draws(200, 2) * y.std(0) + y.mean(0)
    expected = {
        "r2": metrics.r2_score(y, predicted),
        "rmse": metrics.root_mean_squared_error(y, predicted),
        "mae": metrics.mean_absolute_error(y, predicted),
    }
    found = {name: value(task, name, torch.tensor(draws(200, 2)), labels) for name in expected}
    assert found == pytest.approx(expected, rel=1e-4)


def test_only_positions_with_a_label_count():
    random, output = np.random.default_rng(5), torch.tensor(draws(30, 7, 4))
    y = np.where(np.arange(7) < random.integers(1, 8, (30, 1)), random.integers(4, size=(30, 7)), IGNORED)
    true, logits = y[y != IGNORED], output[y != IGNORED]
    expected = {
        "next_token": {
            "accuracy": metrics.accuracy_score(true, logits.argmax(1)),
            "perplexity": functional.cross_entropy(logits, torch.tensor(true)).exp().item(),
        },
        "segmentation": {
            "iou": metrics.jaccard_score(true, logits.argmax(1), average="macro"),
            "dice": metrics.f1_score(true, logits.argmax(1), average="macro"),
        },
    }
    output[y == IGNORED] = torch.nan
    for name, scores in expected.items():
        task, labels = task_for(name, y.astype(np.float32), (7, 4))
        found = {metric: value(task, metric, *task.condense_output(output, labels)) for metric in scores}
        assert found == pytest.approx(scores, rel=1e-5)

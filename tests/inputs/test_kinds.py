import json

import numpy as np
import pyarrow as pa
import pytest
import torch

import rayfl
from rayfl.cli.exporting import export
from rayfl.models.input_adapter import InputAdapter
from rayfl.runner.preparation import prepare
from tests.inputs import support
from tests.inputs.support import KINDS, SMALL_LSTM, SMALL_TRANSFORMER, experiment, labels, prepared, ragged


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_learnt_and_its_export_gives_the_scored_loss(kind, run, tmp_path):
    source, model, settings = KINDS[kind]
    given = experiment(source, model, **settings)
    result = run(given)
    assert result.results["fedavg"]["test"]["local"] > 0.9

    export(result.path, tmp_path / "model.pt2", None, None, {"data.source": source})
    program, job = torch.export.load(tmp_path / "model.pt2").module(), prepare(given).job
    losses = []
    is_fixed = "positions" in json.loads((tmp_path / "model.pt2.json").read_text()).get("padding", "")
    assert is_fixed == (model is SMALL_LSTM)
    for row in job.federation.splits["test"].numbers:
        x, y = (job.federation.whole_samples if is_fixed else job.federation.samples)(np.array([row] * 3))
        module = job.network.module
        arguments, keywords = module.arguments_for(x) if isinstance(module, InputAdapter) else ((x,), {})
        losses.append(job.network.task.losses(program(*arguments, **keywords), y)[0].item())
    assert np.mean(losses) == pytest.approx(result.results["fedavg"]["test"]["loss"], rel=1e-3, abs=1e-6)


def test_the_description_is_enough_to_use_a_text_model(run, tmp_path):
    result = run(experiment(support.reviews(), SMALL_TRANSFORMER, **support.TEXT))
    export(result.path, tmp_path / "model.pt2", None, None, {"data.source": support.reviews()})
    described = json.loads((tmp_path / "model.pt2.json").read_text())
    assert [(one["name"], one["dtype"], one["shape"]) for one in described["inputs"]] == [
        ("input_ids", "int64", [None]),
        ("lengths", "int64", []),
    ]
    words = described["tokens"]["vocabulary"]
    ids = torch.tensor(
        [[words.index(w) for w in text.split()] for text in ("rice was rude", "soup good <padding>")]
    )
    logits = torch.export.load(tmp_path / "model.pt2").module()(ids, lengths=torch.tensor([3, 2]))
    assert [described["classes"][k] for k in logits.argmax(1)] == ["disliked", "liked"]


@pytest.mark.parametrize("model", [SMALL_LSTM, SMALL_TRANSFORMER])
@pytest.mark.parametrize("task", ["classification", "next_token"])
def test_more_padding_changes_no_score(model, task, run):
    def scores(ids):
        source = {"x": ids} | ({"y": labels()} if task == "classification" else {})
        return run(experiment(source, model, task=task, rounds=1, train={})).results["fedavg"]["test"]

    unpadded = scores(ragged())
    for width in (support.LONGEST, 30):
        assert scores(support.padded(width)) == pytest.approx(unpadded, rel=1e-4, abs=1e-6)


def test_a_mask_hides_any_amount_of_padding(run):
    narrow, wide = (
        run(experiment(support.ids_and_mask(width), SMALL_LSTM, rounds=1, train={})).results
        for width in (9, 30)
    )
    assert wide["fedavg"]["test"] == pytest.approx(narrow["fedavg"]["test"], rel=1e-4, abs=1e-6)


def test_a_batch_is_as_long_as_its_longest_sequence():
    federation = prepared({"x": ragged()}, SMALL_LSTM, task="next_token").job.federation
    rows = np.flatnonzero(federation.x[:, 0] <= 4)
    x, y = federation.samples(rows)
    assert (x.shape[1], y.shape[1]) == (1 + 4, 4)


def test_a_model_that_padding_affects_is_not_given_any():
    found = prepared((ragged(), labels()), support.SeesPadding)
    assert any(notice.startswith("Padding changes the model's output") for notice in found.notices)
    module, federation = found.job.network.module, found.job.federation
    together = module(federation.samples(np.arange(8))[0])
    alone = [module.inner(torch.tensor(row)[None])[0] for row in ragged()[:8]]
    torch.testing.assert_close(together, torch.stack(alone))


def test_whole_numbers_stay_floats_for_a_model_that_takes_floats():
    assert not isinstance(prepared((support.padded(), labels()), "mlp").job.network.module, InputAdapter)


def test_a_triple_of_tensors_is_two_inputs_and_a_label():
    ids = torch.from_numpy(support.padded())
    triples = torch.utils.data.TensorDataset((ids > 0).long(), ids, torch.from_numpy(labels()))
    assert "The model gets x[0] as float32; x[1] as int64." in prepared(triples, support.IdsAndMask).notices


def with_index():
    return torch.utils.data.TensorDataset(torch.randn(40, 3), torch.arange(40) % 2, torch.arange(40))


REFUSED = {
    "reads later tokens": ({"x": ragged()}, support.LooksAhead, {"task": "next_token"}),
    "an embedding needs 21 rows": ((2 * support.padded(), labels()), support.Ids, {}),
    "takes attention_mask, input_ids in forward": (
        (support.measurements(), labels()),
        support.IdsAndMask,
        {},
    ),
    "text, which mlp cannot take": (support.reviews(), "mlp", support.TEXT),
    "set task: multilabel or regression": ((support.measurements(), support.measurements() > 0), "mlp", {}),
    "labels that are 0 or 1": ((support.measurements(),) * 2, "mlp", {"task": "multilabel"}),
    r"must be \(x, y\), or a dict": (with_index(), "mlp", {}),
    "dirichlet needs classes": (
        {"x": ragged()},
        SMALL_LSTM,
        {"task": "next_token", "data": {"partition": "dirichlet"}},
    ),
    "row 1, column 'ids' has no list": (
        pa.table({"ids": [[1], None, [1, 2]], "label": [0, 1, 0]}),
        "lstm",
        {},
    ),
    "data.tokens applies to": ((ragged(), labels()), "lstm", {"data": {"tokens": {"length": 5}}}),
    "does not apply to text or sequences": ((ragged(), labels()), "lstm", {"data": {"shift": "label_flip"}}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused(message):
    source, model, settings = REFUSED[message]
    with pytest.raises(rayfl.InputError, match=message):
        prepared(source, model, **settings)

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


def test_rows_that_are_padded_to_different_widths_score_alike(run):
    ids = [np.pad(row, (0, 12 + number % 2 - len(row))) for number, row in enumerate(ragged())]
    plain = {"input_ids": ids, "label": labels()}
    masked = plain | {
        "input_ids": [np.where(row, row, 3) for row in ids],
        "attention_mask": [1 * (row > 0) for row in ids],
    }
    expected, *others = (
        run(experiment(source, SMALL_LSTM, rounds=1, train={})).results["fedavg"]["test"]
        for source in ((ragged(), labels()), pa.table(plain), pa.table(masked))
    )
    assert others == [pytest.approx(expected, rel=1e-4, abs=1e-6)] * 2


def test_files_may_be_padded_to_different_widths():
    files = {
        split: pa.table({"input_ids": list(support.padded(width)), "label": labels()})
        for split, width in (("train", 10), ("test", 12))
    }
    found = prepared(files, SMALL_LSTM).job
    x, _ = found.federation.samples(found.federation.central)
    assert found.network.module.arguments_for(x)[1]["lengths"].tolist() == list(map(len, ragged()))


def test_every_form_of_a_language_models_labels_counts_the_same_tokens():
    ids = support.padded()
    mask, shifted = 1 * (ids > 0), np.pad(ids[:, 1:], ((0, 0), (0, 1)))
    expected = np.where(shifted > 0, shifted, -100)
    sources = [support.triples(torch.from_numpy(np.where(mask, ids, -100)))]
    sources += [
        pa.table({"input_ids": list(ids), "attention_mask": list(mask), "labels": list(y)})
        for y in (ids, shifted)
    ]
    for source in sources:
        np.testing.assert_array_equal(
            prepared(source, SMALL_LSTM, task="next_token").job.federation.y, expected
        )


def test_an_input_passes_over_the_arguments_that_rayfl_computes():
    notices = prepared(support.with_age(), support.AlsoTakesAge).notices
    assert "The model gets tokens as int64; features as float32; lengths as int64." in notices


@pytest.mark.parametrize(("task", "outputs"), [("classification", 1), ("multilabel", 3)])
def test_a_last_sigmoid_gets_a_caution(task, outputs):
    source = support.measurements(), support.measurements()[:, :outputs] > 0
    model = {"name": f"{support.HERE}:EndsInSigmoid", "outputs": outputs}
    assert any(
        "any output above 0 counts as a yes" in text for text in prepared(source, model, task=task).notices
    )


def test_a_warm_start_needs_the_same_vocabulary(run):
    earlier = str(run(experiment(support.reviews(), "linear", rounds=1, **support.TEXT)).path)
    assert prepared(support.reviews(), "linear", init=earlier, **support.TEXT).init
    with pytest.raises(rayfl.InputError, match="has another vocabulary"):
        prepared(support.reviews()[:60], "linear", init=earlier, **support.TEXT)


def left_padded():
    ids = support.padded()[:, ::-1]
    return pa.table({"input_ids": list(ids), "attention_mask": list(1 * (ids > 0)), "label": labels()})


def with_index():
    return torch.utils.data.TensorDataset(torch.randn(40, 3), torch.arange(40) % 2, torch.arange(40))


REFUSED = {
    "reads later tokens": ({"x": ragged()}, support.LooksAhead, {"task": "next_token"}),
    "that it must predict": (
        support.with_age().drop("label"),
        SMALL_TRANSFORMER | {"causal": False},
        {"task": "next_token"},
    ),
    "takes ids, lengths in forward": (support.with_age(), support.WithLengths, {}),
    "Pad on the right": (left_padded(), SMALL_LSTM, {}),
    "pass enforce_sorted=False": ((ragged(), labels()), support.NeedsSortedBatches, {}),
    "an image and not its mask": (
        support.masks(),
        support.Masks,
        {"task": "segmentation", "data": {"augment": "flip"}},
    ),
    "do not have one label for each position": (
        (ragged(), [row[1:] for row in ragged()]),
        SMALL_LSTM,
        {"task": "segmentation"},
    ),
    "finds its labels among the inputs": (
        (np.stack([support.padded()] * 2, 1), support.padded()),
        SMALL_LSTM,
        {"task": "next_token"},
    ),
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

"""The engines agree on sequences of unequal length, and on labels that are arrays."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rayfl
from rayfl.core.packing import IGNORED
from rayfl.engine.choice import ENGINES, EngineSettings, choose_engine
from rayfl.engine.cohort.stack import StackedFit
from rayfl.models.tasks.multilabel import Multilabel
from tests.engine.ragged import LONGEST, LSTM, TRANSFORMER, TaskBench, text_bench
from tests.engine.sequence_models import LENGTH, WIDTH, WORDS, encoder_layer, headed, masked_mean, recurrent
from tests.engine.support import CLASSES, Bench, assert_alike, chain

MODELS = {"linear": "linear", "lstm": LSTM, "transformer": TRANSFORMER}
TEXT_TASKS = ["classification", "next_token"]


def chosen(bench, name="auto", batch_size=4, has_gpu=False, clients=64):
    given = EngineSettings(name=name), rayfl.FedAvg(), bench.network, bench.federation, clients, clients
    with bench.typed():
        return choose_engine(*given, batch_size, has_gpu=lambda: has_gpu)


def with_own_loss(client):
    client.fit(loss=lambda step: 2 * step.task_loss(step.forward().logits))


@pytest.mark.parametrize("task", TEXT_TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_a_built_in_model_on_sequences_of_unequal_length(model, task):
    bench = text_bench(MODELS[model], task, sizes=(7, 13, 1, 10))
    assert len({bench.data(client)[0].shape[1] for client in range(4)}) > 2
    bench.agreed(tolerance=1e-4)
    assert_alike(bench.run("cohort", with_own_loss), bench.run("loop", with_own_loss), 1e-4)
    with pytest.raises(rayfl.InputError, match="compiled cannot run this model"):
        chosen(bench, "compiled")


@pytest.mark.parametrize("task", TEXT_TASKS)
@pytest.mark.parametrize("model", ["lstm", "transformer"])
def test_a_frozen_body_and_batches_of_one_sequence(model, task):
    bench = text_bench(MODELS[model], task, sizes=(3, 4), training={"batch_size": 1})
    for client in bench.agreed(lambda client: client.fit("head"), 1e-4):
        assert bench.changed(client) == {"head.weight", "head.bias"}


def test_a_clients_outputs_are_padded_to_its_longest_sequence():
    bench = text_bench(LSTM, "next_token")
    bench.network.pass_size = 2

    def method(client):
        (client.state["logits"], _), client.state["y"] = client.outputs()

    [client] = bench.run("loop", method, only=[0])
    x, y = bench.data(0)
    assert y.shape[1] == LONGEST
    assert torch.equal(client.state["y"], y)
    torch.testing.assert_close(client.state["logits"][y != IGNORED], bench.network.logits(x)[y != IGNORED])


class Masked(nn.Module):
    """In evaluation mode, padding changes nothing."""

    def __init__(self, layer):
        super().__init__()
        self.words, self.layer, self.fc = nn.Embedding(WORDS, WIDTH), layer, nn.Linear(WIDTH, CLASSES)

    def forward(self, x, padding_mask):
        if isinstance(self.layer, nn.BatchNorm1d):
            states = self.layer(self.words(x).transpose(1, 2)).transpose(1, 2)
        else:
            states = self.layer(self.words(x), src_key_padding_mask=padding_mask)
        return self.fc(states.masked_fill(padding_mask.unsqueeze(2), 0).sum(1))


def test_a_users_model_with_a_mask_runs_in_cohorts():
    text_bench(lambda: Masked(encoder_layer())).agreed(tolerance=1e-4)


def test_batchnorm_over_padded_positions_falls_back():
    bench = text_bench(lambda: Masked(nn.BatchNorm1d(WIDTH)))
    assert bench.unsupported_reason().endswith("changes with the padding of a batch")
    with pytest.raises(AssertionError, match="not close"):
        assert_alike(bench.run("cohort"), bench.run("loop"), 1e-3)


def test_a_model_that_runs_each_length_by_itself_falls_back():
    model = headed(lambda net, x: net.words(x).mean(1), words=lambda: nn.Embedding(WORDS, WIDTH))
    assert "each length by themselves" in text_bench(model).unsupported_reason()


def sequences(random, lengths, *shape):
    """Of ids, or of numbers if a position has a `shape`."""
    rows = [random.normal(size=(n, *shape)) if shape else random.integers(1, WORDS, n) for n in lengths]
    return np.fromiter(rows, object)


def lengths_of(random, count):
    return np.minimum(random.geometric(0.3, count), LONGEST)


def ids_and_mask(random, count):
    mask = np.arange(LONGEST) < lengths_of(random, count)[:, None]
    return {"input_ids": random.integers(1, WORDS, mask.shape), "attention_mask": mask.astype(np.int64)}


def ragged_ids(random, count):
    return {"ids": sequences(random, lengths_of(random, count))}


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.gru = (
            nn.Embedding(WORDS, WIDTH, padding_idx=0),
            nn.GRU(WIDTH, WIDTH, batch_first=True),
        )
        self.conv, self.fc = nn.Conv1d(WIDTH, WIDTH, 3), nn.LazyLinear(CLASSES)


class MeanUnderMask(Parts):
    def forward(self, input_ids, attention_mask):
        mask = attention_mask.unsqueeze(-1).float()
        return self.fc((self.words(input_ids) * mask).sum(1) / mask.sum(1))


class IdsAndNumbers(Parts):
    def forward(self, ward, numbers):
        return self.fc(torch.cat([self.words(ward), numbers], 1))


class AsDict(Parts):
    def forward(self, inputs):
        return self.fc(torch.cat([self.words(inputs["ward"]), inputs["numbers"]], 1))


class TwoTexts(Parts):
    def forward(self, first, second):
        return self.fc(torch.cat([masked_mean(self.words(x), x) for x in (first, second)], 1))


class IndexesTheLastState(Parts):
    def forward(self, series, numbers, lengths):
        states = self.gru(series)[0]
        return self.fc(torch.cat([states[torch.arange(states.size(0)), lengths - 1], numbers], 1))


class GathersTheLastState(Parts):
    def forward(self, x, lengths):
        last = (lengths - 1).view(-1, 1, 1).expand(-1, 1, WIDTH)
        return self.fc(self.gru(self.words(x))[0].gather(1, last).squeeze(1))


class NeedsThreePositions(Parts):
    def forward(self, x):
        return self.fc(self.conv(self.words(x).transpose(1, 2)).amax(2))


class Packs(Parts):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(self.words(x), lengths.cpu(), batch_first=True, enforce_sorted=False)
        return self.fc(self.gru(packed)[1][0])


def ward_and_numbers(random, count):
    return {"ward": random.integers(WORDS, size=count), "numbers": random.normal(size=(count, 2))}


def two_texts(random, count):
    return {name: sequences(random, lengths_of(random, count)) for name in ("first", "second")}


def series_and_numbers(random, count):
    series = sequences(random, lengths_of(random, count), WIDTH)
    return {"series": series, "numbers": random.normal(size=(count, 2))}


SEVERAL_INPUTS = [
    (MeanUnderMask, ids_and_mask),
    (IdsAndNumbers, ward_and_numbers),
    (AsDict, ward_and_numbers),
    (TwoTexts, two_texts),
    (IndexesTheLastState, series_and_numbers),
    (GathersTheLastState, ragged_ids),
    (NeedsThreePositions, ragged_ids),
]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # as AsDict is tried on one tensor
@pytest.mark.parametrize(("model", "inputs"), SEVERAL_INPUTS)
def test_a_users_model_of_ids_masks_or_several_inputs_runs_in_cohorts(model, inputs):
    bench = text_bench(model, inputs=inputs, head="fc", sizes=(7, 13, 1, 10))
    bench.agreed(tolerance=1e-4)
    assert_alike(bench.run("cohort", with_own_loss), bench.run("loop", with_own_loss), 1e-4)
    settings, reason = chosen(bench)
    assert settings.name == "cohort"
    assert reason == "not compiled, since there are no kernels for ids, sequences or several inputs"


def test_a_model_that_packs_its_sequences_falls_back():
    settings, reason = chosen(text_bench(Packs, head="fc"))
    assert settings.name == "loop"
    assert "cannot be traced" in reason


def zeros_and_ones(random, count):
    return random.integers(2, size=(count, 4)).astype(np.float32)


def masks(random, count):
    return random.choice([0, 1, 2, IGNORED], (count, 6, 6)).astype(np.float32)


def outputs(count):
    return lambda: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, count))


class Rescaled(Multilabel):
    def losses(self, output, y):
        return super().losses(output, y) * (1 + y.sum(1))


class RescaledByTheBatch(Multilabel):
    def losses(self, output, y):
        return super().losses(output, y) * (1 + y.mean())


LABELLED = {
    "multilabel": {"model": outputs(4), "task": "multilabel", "labels": zeros_and_ones},
    "weighted multilabel": {
        "model": outputs(4),
        "task": {"name": "multilabel", "class_weights": "balanced"},
        "labels": zeros_and_ones,
    },
    "several numbers": {
        "model": outputs(2),
        "task": "regression",
        "labels": lambda random, count: random.normal((1, 50), (1, 9), (count, 2)).astype(np.float32),
    },
    "masks": {
        "model": lambda: nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 1)),
        "shape": (2, 6, 6),
        "task": "segmentation",
        "labels": masks,
    },
    "class weights": {"model": outputs(3), "task": {"name": "classification", "class_weights": {"a": 5}}},
    "one logit": {
        "model": outputs(1),
        "classes": 2,
        "labels": lambda random, count: random.integers(2, size=count),
    },
}


@pytest.mark.parametrize("engine", ["cohort", "compiled"])
@pytest.mark.parametrize("name", LABELLED)
def test_a_task_trains_as_on_the_loop_engine(name, engine):
    bench = TaskBench(**{"shape": (5,), "sizes": (7, 13, 1, 10)} | LABELLED[name], dtype=torch.float32)
    assert chosen(bench, engine)[0].name == engine
    for method in (lambda client: client.fit(), with_own_loss, lambda client: client.fit("head")):
        ours, theirs = bench.run(engine, method), bench.run("loop", method)
        assert_alike(ours, theirs, 1e-4)
        assert [(one.hits, one.predicted) for one in ours] == [(one.hits, one.predicted) for one in theirs]
        assert all(map(bench.changed, ours))


def test_the_compiled_engine_condenses_a_masks_logits_as_the_others_do():
    bench = TaskBench(**LABELLED["masks"], dtype=torch.float32)
    given = bench.network, bench.federation, torch.device("cpu")
    torch.testing.assert_close(*(ENGINES[name](*given).logits(np.arange(9)) for name in ("compiled", "loop")))


@pytest.mark.parametrize(
    ("task", "is_separate"), [(Multilabel, False), (Rescaled, False), (RescaledByTheBatch, True)]
)
def test_only_a_loss_of_several_labels_that_depends_on_its_batch_is_taken_client_by_client(task, is_separate):
    original = StackedFit._separate_losses
    bench = TaskBench(outputs(4), (5,), task=task(), labels=zeros_and_ones, dtype=torch.float32)
    with patch.object(StackedFit, "_separate_losses", autospec=True, side_effect=original) as separate:
        bench.agreed(tolerance=1e-4)
    assert separate.called == is_separate


def sized(kind, width):
    """A model of 80 positions."""
    if kind == "transformer":  # on numbers, where it has no Embedding
        return TaskBench({"name": kind, "width": width}, (80, 2), sizes=(200, 9), dtype=torch.float32)
    return Bench(
        headed(lambda net, x: net.layer(x)[0][:, -1], layer=lambda: kind(2, width, batch_first=True)),
        (80, 2),
        sizes=(200, 9),
        dtype=torch.float32,
    )


@pytest.mark.parametrize(
    ("kind", "width", "clients", "faster"),
    [
        (nn.LSTM, 16, 16, "cohort"),
        (nn.LSTM, 64, 16, "loop"),
        (nn.LSTM, 16, 2, "loop"),
        (nn.GRU, 256, 2, "cohort"),
        ("transformer", 16, 16, "cohort"),
        ("transformer", 64, 16, "loop"),
    ],
)
def test_a_sequence_model_takes_cohorts_on_a_gpu_and_on_a_cpu_if_they_are_faster(
    kind, width, clients, faster
):
    bench = sized(kind, width)
    settings, reason = chosen(bench, batch_size=10, clients=clients)
    assert settings.name == faster
    assert ("would not be faster" in reason) == (faster == "loop")
    assert chosen(bench, batch_size=10, clients=clients, has_gpu=True)[0].name == "cohort"


def test_a_cohorts_size_counts_what_a_recurrent_layer_keeps_of_each_position():
    def size(length):
        bench = Bench(recurrent(nn.GRU, num_layers=20), (length, WIDTH), sizes=(100, 9), dtype=torch.float32)
        return chosen(bench, "cohort", batch_size=100)[0].cohort_size

    assert (size(2), size(4 * LENGTH)) == (32, 4)


def test_a_model_without_sequence_layers_keeps_cohorts_however_large():
    bench = Bench(lambda: chain(nn.Linear(5, 30_000), nn.LayerNorm(30_000)), (5,), sizes=(200, 9))
    settings, _ = chosen(bench, batch_size=200)
    assert (settings.name, settings.cohort_size) == ("cohort", 1)

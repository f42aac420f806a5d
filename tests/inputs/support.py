"""Samples of each kind of input and label, and models as users write them."""

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayfl.config.reading import read_experiment
from rayfl.runner.preparation import prepare

HERE = __file__
ROWS, LONGEST, IDS = 96, 9, 11
WORDS = (["good", "fine", "lovely"], ["bad", "cold", "rude"], ["the", "soup", "was", "rice", "and"])


def experiment(source, model, **settings):
    data = {"source": source, "partition": {"name": "iid", "clients": 3}} | settings.pop("data", {})
    return read_experiment(
        {
            "data": data,
            "model": f"{HERE}:{model.__name__}" if isinstance(model, type) else model,
            "rounds": 8,
            "train": {"optimizer": "adam", "lr": 0.05, "batch_size": 8},
            "eval": {"every": 0},
            "runtime": {"backend": "local", "gpus_per_actor": 0},
            "report": False,
        }
        | settings
    )


def prepared(source, model, **settings):
    return prepare(experiment(source, model, **settings))


def labels():
    return np.arange(ROWS) % 2


def ragged():
    """A sequence's ids are from 1 to 5 in class 0, and from 6 to 10 in class 1."""
    random = np.random.default_rng(0)
    return [random.integers(1, 6, random.integers(2, LONGEST + 1)) + 5 * label for label in labels()]


def padded(width=LONGEST):
    return np.stack([np.pad(row, (0, width - len(row))) for row in ragged()])


def counting():
    """Each id is followed by the next, in a circle."""
    return [(row[0] + np.arange(len(row))) % (IDS - 1) + 1 for row in ragged()]


def reviews():
    random = np.random.default_rng(0)
    texts = [
        " ".join([*random.choice(WORDS[2], random.integers(1, 5)), random.choice(WORDS[label])])
        for label in labels()
    ]
    return pa.table({"review": texts, "label": np.array(["liked", "disliked"])[labels()]})


def measurements():
    x = np.random.default_rng(0).normal(size=(ROWS, 3)).astype(np.float32)
    return x + np.sign(x)


class Ids(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed, self.out = nn.Embedding(IDS, 8, padding_idx=0), nn.Linear(8, classes)

    def forward(self, ids):
        return self.out(self.embed(ids).sum(1))


class IdsAndMask(Ids):
    def forward(self, attention_mask, input_ids):
        return self.out((self.embed(input_ids) * attention_mask[..., None]).sum(1))


class TokensAndLength(Ids):
    def forward(self, tokens, length):
        return self.out(self.embed(tokens).sum(1) / length[:, None])


class Pair(Ids):
    def forward(self, pair):
        tokens, length = pair
        return self.out(self.embed(tokens).sum(1) / length[:, None])


class WithLengths(Ids):
    def forward(self, ids, lengths):
        return self.out(self.embed(ids).sum(1) / lengths[:, None])


class SeesPadding(Ids):
    def forward(self, ids):
        return self.out(self.embed(ids).mean(1))


class LooksAhead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(IDS, 8), nn.Linear(8, IDS)
        self.gru = nn.GRU(8, 4, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.out(self.gru(self.embed(ids))[0])


class TakesPadding(Ids):
    def forward(self, ids, padding_mask=None):
        return self.out(self.embed(ids).masked_fill(padding_mask[..., None], 0).sum(1))


class AlsoTakesAge(Ids):
    def forward(self, ids, lengths, age):
        return self.out(self.embed(ids).sum(1) / lengths[:, None] + age)


class NeedsSortedBatches(Ids):
    def forward(self, ids, lengths):
        nn.utils.rnn.pack_padded_sequence(self.embed(ids), lengths, batch_first=True)
        return super().forward(ids)


class EndsInSigmoid(nn.Sequential):
    def __init__(self, input_shape, outputs=1):
        super().__init__(nn.Linear(input_shape[0], outputs), nn.Sigmoid())


class OneLogit(nn.Sequential):
    def __init__(self, input_shape):
        super().__init__(nn.Linear(input_shape[0], 1))


class Masks(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 1))


class Visits(torch.utils.data.Dataset):
    def __init__(self):
        self.ids, self.y = torch.from_numpy(padded()), labels()

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return (self.ids[row], self.ids[row].count_nonzero()), self.y[row]


def ids_and_mask(width=LONGEST):
    ids = padded(width)
    return pa.table(
        {"input_ids": list(ids), "attention_mask": list((ids > 0).astype(int)), "label": labels()}
    )


def triples(y):
    ids = torch.from_numpy(padded())
    return torch.utils.data.TensorDataset(ids, (ids > 0).long(), y)


def with_age():
    return pa.table({"tokens": ragged(), "age": measurements()[:, 0], "label": labels()})


def masks():
    x = np.random.default_rng(0).choice([-1.0, 1.0], (ROWS, 1, 4, 4))
    return x, (x[:, 0] > 0).astype(int)


SMALL_LSTM = {"name": "lstm", "hidden": 16, "layers": 1}
SMALL_TRANSFORMER = {"name": "transformer", "width": 16, "layers": 1}
TEXT = {"data": {"text": "review"}}
# A source, a model that can learn it, and further settings.
KINDS = {
    "ids": ((padded(), labels()), Ids, {}),
    "ids and mask": (ids_and_mask(), IdsAndMask, {}),
    "triple": (triples(torch.from_numpy(labels())), SMALL_TRANSFORMER, {}),
    "mask as padding": (ids_and_mask(), TakesPadding, {}),
    "pair": (Visits(), TokensAndLength, {}),
    "pair in one argument": (Visits(), Pair, {}),
    "ragged": ((ragged(), labels()), WithLengths, {}),
    "ragged, by length": ((ragged(), labels()), SeesPadding, {}),
    "series": (([row[:, None] / 5 - 1 for row in ragged()], labels()), SMALL_LSTM, {}),
    "text, linear": (reviews(), "linear", TEXT),
    "text, lstm": (reviews(), SMALL_LSTM, TEXT),
    "text, transformer": (reviews(), SMALL_TRANSFORMER, TEXT),
    "next token": ({"x": counting()}, SMALL_LSTM, {"task": "next_token"}),
    "one logit": ((measurements(), measurements()[:, 0] > 0), OneLogit, {}),
    "multilabel": ((measurements(), measurements() > 0), "linear", {"task": "multilabel"}),
    "several numbers": ((measurements(), measurements()[:, :2] * [1, 100]), "linear", {"task": "regression"}),
    "masks": (masks(), Masks, {"task": "segmentation"}),
}

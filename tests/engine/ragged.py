"""A bench whose task sees its labels first, and whose batches are cut to their longest sequence."""

from dataclasses import dataclass

import numpy as np
import torch

from rayfl.core.packing import packed, packed_ids, packing_of
from rayfl.data.federation import Rows
from rayfl.models import MODELS
from rayfl.models.building import build_network
from rayfl.models.inputs import Inputs
from rayfl.models.tasks import TASKS
from rayfl.models.tasks.base import Labels
from tests.engine.sequence_models import WORDS
from tests.engine.support import CLASSES, Bench, Given, InDefaultType

LONGEST = 12
LSTM = {"name": "lstm", "embedding": 4, "hidden": 6}
TRANSFORMER = {"name": "transformer", "width": 8, "heads": 2}


@dataclass
class TaskBench(Bench):
    """`model` and `task` may be settings. With the `shape` None, samples are ids of unequal length.

    `inputs` gives arrays by name.
    """

    shape: tuple | None = None
    task: object = "classification"
    labels: object = lambda random, count: random.integers(CLASSES, size=count)
    classes: int = CLASSES

    def __post_init__(self):
        random, total = np.random.default_rng(0), sum(self.sizes) + 9
        if self.inputs:
            named = self.inputs(random, total)
            packing, width = packing_of(named)
            x = packed(named, packing, width)
        elif self.shape is None:
            lengths = np.minimum(1 + random.geometric(0.4, total), LONGEST)
            lengths[0] = LONGEST
            x, packing = packed_ids("tokens", random.integers(1, WORDS, lengths.sum()), lengths)
        else:
            x, packing = random.standard_normal((total, *self.shape), np.float32), None
        rows, inputs = Rows(np.arange(sum(self.sizes)), np.cumsum([0, *self.sizes])), Inputs(x, packing)
        task = TASKS.parse(self.task) if isinstance(self.task, str | dict) else self.task
        classes = () if task.numeric else tuple("abc"[: self.classes])
        y, _ = task.encode_labels(Labels(self.labels(random, total), classes, rows.numbers, inputs))
        task.prepare(torch.from_numpy(y[rows.numbers]))
        names = np.arange(len(self.sizes)).astype(str)
        layout = {"packing": packing, "has_sequence_labels": task.is_per_position and inputs.is_ragged}
        self.federation = InDefaultType(x, y, {"train": rows}, names, classes, **layout)
        is_named = isinstance(self.model, str | dict)
        model = (
            MODELS.parse(self.model) if is_named else Given(name="net", factory=self.model, head=self.head)
        )
        with self.typed():
            self.examples = self.federation.whole_samples(np.arange(total - 9, total))[0]
            self.network = build_network(model, self.examples, len(classes), 0, task, inputs=inputs)
        self.start = self.network.read()


def text_bench(model, task="classification", **options):
    if task == "next_token":  # whose labels are in the inputs
        options["labels"] = lambda random, count: np.zeros((count, 0), np.float32)
    return TaskBench(model, task=task, dtype=torch.float32, **options)

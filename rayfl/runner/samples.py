"""Turns a federation's samples and labels into those that its model and its task take."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rayfl.config.schema import Experiment
from rayfl.core.errors import InputError
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.data.tokens import Tokens, tokenize
from rayfl.models.inputs import Inputs
from rayfl.models.tasks.base import Labels, Task


class Encoded(NamedTuple):
    federation: Federation
    task: Task  # once it has seen the training labels
    inputs: Inputs
    notices: list[str]


def encode_for(experiment: Experiment, federation: Federation, is_new: Array) -> Encoded:
    """Nothing is learnt from the clients that are `is_new`."""
    task, notices = experiment.task.model_copy(), federation.notices()
    if federation.holds_instructions != task.takes_text:
        raise InputError(
            f"task: {task.title} does not fit the data. Instructions, and only they, take task: generation."
        )
    trained = federation.train.numbers
    if experiment.data.scaling != "all_clients":
        trained = trained[np.repeat(~is_new, federation.train.sizes())]
    is_text, vocabulary = federation.is_text and not task.takes_text, None
    if is_text:
        federation, vocabulary, text_notices = _tokenized(experiment, federation, trained)
        notices += text_notices
    encoded = task.encode_samples(federation.x, experiment.model)
    features = (federation.encoding or {}).get("features", ())
    are_pixels = federation.scale is not None
    most_tokens = experiment.data.tokens.length
    inputs = Inputs(encoded.x, federation.packing, features, vocabulary, is_text, are_pixels, most_tokens)
    names = federation.classes or federation.label_names
    y, label_notices = task.encode_labels(Labels(federation.y, names, trained, inputs))
    task.prepare(torch.from_numpy(y[trained]))
    federation = replace(
        federation,
        x=encoded.x,
        y=y,
        answers=encoded.answers,
        has_sequence_labels=task.is_per_position and inputs.is_ragged and y.shape[1:] == (inputs.positions,),
    )
    return Encoded(federation, task, inputs, notices + encoded.notices + label_notices)


def _tokenized(
    experiment: Experiment, federation: Federation, trained: Array
) -> tuple[Federation, int | None, list[str]]:
    """Also the size of the vocabulary, unless the model has a tokenizer of its own, and the notices."""
    settings = experiment.data.tokens
    if found := experiment.model.tokenized_text(federation.x, settings.length):
        if settings != Tokens(length=settings.length):
            raise InputError("data.tokens: the model has its own tokenizer, so only length applies")
        if experiment.task.is_per_position:
            raise InputError("model: hf gives one output for each text, not for each position. Try lstm.")
        return replace(federation, x=found[0], has_pretrained_tokens=True), None, found[1]
    text = tokenize(
        federation.x, settings.model_copy(update={"unit": settings.unit or federation.text_unit}), trained
    )
    federation = replace(federation, x=text.x, packing=text.packing, encoding={"tokens": text.encoding})
    return federation, len(text.vocabulary), text.notices

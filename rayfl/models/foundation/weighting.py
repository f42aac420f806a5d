"""FedDPA's instance-wise weighting. The more an input q is like a client's training inputs p, the more
weight its local adapter gets:

    α(q) = scale · clamp(mean over s of similarity(e(q), e(p_s)), 0, 1).

The references p_s are drawn afresh for each input, by a seed that the input itself decides.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Self, cast

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.options import Options
from rayfl.core.randomness import generator
from rayfl.models.foundation.adapted import Adapted, Embeddings, Representation

Similarity = Literal["cosine", "pearson", "l2"]


def similarities(kind: Similarity, query: Tensor, references: Tensor) -> Tensor:
    if kind == "l2":
        return 1 / (1 + (references - query).norm(dim=-1))
    if kind == "pearson":
        query, references = (rows - rows.mean(-1, keepdim=True) for rows in (query, references))
    return functional.cosine_similarity(query, references, dim=-1)


def embed_training_data(client: Client) -> Embeddings:
    model = cast(Adapted, client.model).eval()
    parts = [model.embed(x) for x, _ in client.batches(plain=True)]
    return {kind: torch.cat([part[kind] for part in parts]) for kind in parts[0]}


class Weighting(Options):
    weight: float | None = Field(None, ge=0, le=1)  # a fixed α, in place of all that follows
    scale: float | None = Field(None, ge=0, le=1)  # default: the α that the local adapter was trained at
    similarity: Similarity = "cosine"
    representation: Representation | None = None
    references: PositiveInt | Literal["all"] = 5
    centre: bool = False  # whether the mean embedding of all clients is subtracted first

    @model_validator(mode="after")
    def _no_option_is_ignored(self) -> Self:
        if self.weight is None:
            return self
        for name, field in Weighting.model_fields.items():
            if name != "weight" and getattr(self, name) != field.default:
                raise InputError(f"weight fixes the mix, so {name} would do nothing; keep one")
        return self

    @contextmanager
    def applied(self, client: Client) -> Iterator[None]:
        """A client that has never trained its local adapter predicts with the shared one alone."""
        model = cast(Adapted, client.model).eval()
        if not float(model.share):
            yield
            return
        model.weigher = Weigher(self, client)
        try:
            yield
        finally:
            model.weigher = None


class Weigher:
    """One client's α, for any inputs."""

    def __init__(self, options: Weighting, client: Client) -> None:
        self.options = options
        if options.weight is not None:
            return
        model = cast(Adapted, client.model)
        self._kind = options.representation or model.representation
        self._scale = float(model.share) if options.scale is None else options.scale
        self._centre = client.received["centre"][self._kind].cpu() if options.centre else 0
        self._references = embed_training_data(client)[self._kind] - self._centre
        self._seed = client.generator("references").initial_seed()
        self._known: dict[str, float] = {}

    def __call__(self, model: Adapted, x: Tensor) -> float | Tensor:
        if self.options.weight is not None:
            return float(self.options.weight)
        keys = [hashlib.blake2b(identity, digest_size=12).hexdigest() for identity in model.identities(x)]
        if new := [row for row, key in enumerate(keys) if key not in self._known]:
            queries = model.embed(x[new])[self._kind] - self._centre
            self._known |= {keys[row]: self._share(keys[row], q) for row, q in zip(new, queries, strict=True)}
        return torch.tensor([self._known[key] for key in keys], device=x.device)

    def _share(self, key: str, query: Tensor) -> float:
        references = self._references
        count = self.options.references
        if count != "all" and count < len(references):
            references = references[generator(self._seed, key).choice(len(references), count, replace=False)]
        similarity = similarities(self.options.similarity, query, references).mean()
        return self._scale * similarity.clamp(0, 1).item()

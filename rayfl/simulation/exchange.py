"""The one exchange that precedes an `ExchangingPersonalizer`.

It is as large as a round: a seeded sample of the clients contributes. So each worker can work it out for
itself, and gets the same bits as any other.
"""

import numpy as np
import torch

from rayfl.core.client import Client
from rayfl.core.methods import ExchangingPersonalizer
from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors, digest
from rayfl.engine.client import RoundContext
from rayfl.simulation.worker import Worker

CONTRIBUTORS = 100


def mean_contribution(method: ExchangingPersonalizer, worker: Worker, context: RoundContext) -> Tensors:
    key, job = (method.title, digest(context.weights)), worker.job
    if key not in worker.last_exchange:
        eligible = np.flatnonzero((job.federation.train.sizes() > 0) & ~job.is_new)
        chosen = generator(job.seed, "exchange").choice(
            eligible, min(CONTRIBUTORS, len(eligible)), replace=False
        )
        uploads: list[Tensors] = []

        def contribute(client: Client) -> None:
            uploads.append(method.contribute(client))

        for index in sorted(chosen.tolist()):
            worker.run(contribute, context, worker.clients(context, (index,), {}))
        mean = {name: torch.stack([upload[name] for upload in uploads]).mean(0) for name in uploads[0]}
        worker.last_exchange = {key: mean}
    return worker.last_exchange[key]

import pytest
import torch

from rayfl.simulation.devices import repeatable
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast
from tests.support import simulate


@pytest.fixture
def personalized():
    """Client 0 after a personalizer, and the weights that it began with."""

    def personalized(method, *overrides):
        simulation = simulate(*overrides, personalize={"epochs": 3} | method, rounds=1)
        job = simulation.job
        [(label, stage)] = job.personalizations.items()
        worker = Worker(job, torch.device("cpu")).personalizing(label)
        broadcast = Broadcast(stage.rename(simulation.weights), {})
        with repeatable(job):
            context = worker.context(broadcast, 0, stage.method.training(job.training))
            [client] = worker.clients(context, (0,), {})
            start = client.weights
            worker.run(stage.method.personalize, context, [client])
        return client, start

    return personalized

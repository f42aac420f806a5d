"""A fast, exactly repeatable simulator for personalized federated learning, on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayfl.algorithms.fedavg import FedAvg as FedAvg
    from rayfl.config.schema import Experiment as Experiment
    from rayfl.core.client import Client as Client
    from rayfl.core.client import Step as Step
    from rayfl.core.errors import DivergenceError as DivergenceError
    from rayfl.core.errors import InputError as InputError
    from rayfl.core.errors import RunError as RunError
    from rayfl.core.methods import Algorithm as Algorithm
    from rayfl.core.methods import Personalizer as Personalizer
    from rayfl.core.methods import Setup as Setup
    from rayfl.core.model import Model as Model
    from rayfl.core.server import Server as Server
    from rayfl.distributed.connection import private_ray as private_ray
    from rayfl.launch import run as run
    from rayfl.models.tasks import Classification as Classification
    from rayfl.models.tasks import Regression as Regression
    from rayfl.models.tasks import Task as Task
    from rayfl.runner.callbacks import Callback as Callback
    from rayfl.runner.result import Result as Result
    from rayfl.runner.result import load as load
    from rayfl.storage.sweep_folder import SweepResult as SweepResult
    from rayfl.storage.sweep_folder import load_sweep as load_sweep
    from rayfl.tune.commands import study as study
    from rayfl.tune.commands import sweep as sweep
    from rayfl.tune.trainables import trainable as trainable

# Names are imported on first use, so that `rayfl --help` does not wait for torch.
_HOMES = {
    "Algorithm": "core.methods",
    "Callback": "runner.callbacks",
    "Classification": "models.tasks",
    "Client": "core.client",
    "DivergenceError": "core.errors",
    "Experiment": "config.schema",
    "FedAvg": "algorithms.fedavg",
    "InputError": "core.errors",
    "Model": "core.model",
    "Personalizer": "core.methods",
    "Regression": "models.tasks",
    "Result": "runner.result",
    "RunError": "core.errors",
    "Server": "core.server",
    "Setup": "core.methods",
    "Step": "core.client",
    "SweepResult": "storage.sweep_folder",
    "Task": "models.tasks",
    "load": "runner.result",
    "load_sweep": "storage.sweep_folder",
    "private_ray": "distributed.connection",
    "run": "launch",
    "study": "tune.commands",
    "sweep": "tune.commands",
    "trainable": "tune.trainables",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rayfl' has no attribute {name!r}")
    return getattr(import_module(f"rayfl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

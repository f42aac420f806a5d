"""A fast, exactly repeatable simulator for personalized federated learning, on Ray.

The names here are the public API, which docs/api.md describes.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayfl.algorithms.fedavg import FedAvg as FedAvg
    from rayfl.algorithms.server_optimizers import ServerOptimizer as ServerOptimizer
    from rayfl.config.schema import Experiment as Experiment
    from rayfl.core.client import Client as Client
    from rayfl.core.client import Output as Output
    from rayfl.core.client import Step as Step
    from rayfl.core.errors import DivergenceError as DivergenceError
    from rayfl.core.errors import InputError as InputError
    from rayfl.core.errors import RunError as RunError
    from rayfl.core.methods import Algorithm as Algorithm
    from rayfl.core.methods import Personalizer as Personalizer
    from rayfl.core.methods import Setup as Setup
    from rayfl.core.model import Model as Model
    from rayfl.core.penalties import GradientTerm as GradientTerm
    from rayfl.core.penalties import balanced_softmax as balanced_softmax
    from rayfl.core.penalties import log_counts as log_counts
    from rayfl.core.penalties import proximal as proximal
    from rayfl.core.pure_loss import PureLoss as PureLoss
    from rayfl.core.schedules import Schedule as Schedule
    from rayfl.core.server import Server as Server
    from rayfl.core.tensors import Layout as Layout
    from rayfl.core.tensors import Tensors as Tensors
    from rayfl.core.training import Training as Training
    from rayfl.data.augmentations import Augmentation as Augmentation
    from rayfl.data.partitions import Partition as Partition
    from rayfl.data.shifts import Shift as Shift
    from rayfl.distributed.connection import private_ray as private_ray
    from rayfl.launch import run as run
    from rayfl.models.tasks import Classification as Classification
    from rayfl.models.tasks import Regression as Regression
    from rayfl.models.tasks import Task as Task
    from rayfl.runner.callbacks import Callback as Callback
    from rayfl.runner.result import Result as Result
    from rayfl.runner.result import load as load
    from rayfl.runner.sweep_result import SweepResult as SweepResult
    from rayfl.runner.sweep_result import load_sweep as load_sweep
    from rayfl.simulation.compression import Compressor as Compressor
    from rayfl.simulation.sampling_rules import ClientPool as ClientPool
    from rayfl.simulation.sampling_rules import SamplingRule as SamplingRule
    from rayfl.tune.commands import study as study
    from rayfl.tune.commands import sweep as sweep
    from rayfl.tune.trainables import trainable as trainable

# Names are imported on first use, so that `rayfl --help` does not wait for torch.
_MODULES = {
    "Algorithm": "core.methods",
    "Augmentation": "data.augmentations",
    "Callback": "runner.callbacks",
    "Classification": "models.tasks",
    "Client": "core.client",
    "ClientPool": "simulation.sampling_rules",
    "Compressor": "simulation.compression",
    "DivergenceError": "core.errors",
    "Experiment": "config.schema",
    "FedAvg": "algorithms.fedavg",
    "GradientTerm": "core.penalties",
    "InputError": "core.errors",
    "Layout": "core.tensors",
    "Model": "core.model",
    "Output": "core.client",
    "Partition": "data.partitions",
    "Personalizer": "core.methods",
    "PureLoss": "core.pure_loss",
    "Regression": "models.tasks",
    "Result": "runner.result",
    "RunError": "core.errors",
    "SamplingRule": "simulation.sampling_rules",
    "Schedule": "core.schedules",
    "Server": "core.server",
    "ServerOptimizer": "algorithms.server_optimizers",
    "Setup": "core.methods",
    "Shift": "data.shifts",
    "Step": "core.client",
    "SweepResult": "runner.sweep_result",
    "Task": "models.tasks",
    "Tensors": "core.tensors",
    "Training": "core.training",
    "balanced_softmax": "core.penalties",
    "load": "runner.result",
    "load_sweep": "runner.sweep_result",
    "log_counts": "core.penalties",
    "private_ray": "distributed.connection",
    "proximal": "core.penalties",
    "run": "launch",
    "study": "tune.commands",
    "sweep": "tune.commands",
    "trainable": "tune.trainables",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rayfl' has no attribute {name!r}")
    return getattr(import_module(f"rayfl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

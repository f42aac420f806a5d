"""What a model is trained for: a loss, and the metrics that score it."""

from rayfl.core.options import Registry
from rayfl.models.tasks.base import Metrics, Task
from rayfl.models.tasks.classification import Classification
from rayfl.models.tasks.generation import Generation
from rayfl.models.tasks.multilabel import Multilabel
from rayfl.models.tasks.positions import NextToken, Segmentation
from rayfl.models.tasks.ranking import area_under_roc
from rayfl.models.tasks.regression import Regression

__all__ = ["TASKS", "Classification", "Generation", "Metrics", "Regression", "Task", "area_under_roc"]

TASKS = Registry(
    "task",
    Task,
    {
        "classification": Classification,
        "regression": Regression,
        "multilabel": Multilabel,
        "next_token": NextToken,
        "segmentation": Segmentation,
        "generation": Generation,
    },
)

"""The interface between the shared workflows and a task."""

import pkgutil
from typing import Any, Protocol

import pyarrow as pa
import torch

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.inference.recommender import Recommender
from distrec.tasks.context import RunContext, WarmStartOptions
from distrec.tasks.model_registry import get_model_spec
from distrec.tasks.results import TrainingResult


class Task(Protocol):
    """A prediction problem, with its own preprocessing, training, evaluation and inference.

    Attributes:
        required_columns: The event columns without which the task cannot train.
        optional_columns: The event columns that are read if the input has them.
        primary_metric: The metric by which models are selected, compared and tuned.
        higher_is_better: Whether `primary_metric` is maximized.
    """

    required_columns: tuple[str, ...]
    optional_columns: tuple[str, ...]
    primary_metric: str
    higher_is_better: bool

    def prepare_data(self, context: RunContext) -> Any:
        """Run the data stages of `context`, or reuse their cached output, and return the workers' input."""
        ...

    def train_model(self, context: RunContext) -> TrainingResult:
        """Prepare the data, train from scratch and evaluate. Refit and save if `context.output_directory` is set."""
        ...

    def fine_tune_model(self, context: RunContext, options: WarmStartOptions) -> TrainingResult:
        """Continue training `options.base_model` on the training split, evaluate, refit and save.

        No hyperparameter is selected on the validation split, so the promotion gate can use it as a test split.
        """
        ...

    def load_recommender(self, artifact: ModelArtifact, device: torch.device) -> Recommender:
        """Load the saved model in `artifact` onto `device`."""
        ...

    def generate_demo_data(self) -> tuple[pa.Table, pa.Table]:
        """Return synthetic events and items on which the task's models can train."""
        ...


def get_task(model_name: str) -> Task:
    """Import and return the task of the model called `model_name`."""
    return pkgutil.resolve_name(get_model_spec(model_name).task.implementation)()

"""The next-item task: the driver prepares the data, and the workers train, evaluate, refit and save."""

from functools import partial

import pyarrow as pa
import torch

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.data import demo
from distrec.data.schema.columns import EVENT_TYPE, ITEM, ORDER, QUANTITY, TIME, USER
from distrec.tasks.base import Task
from distrec.tasks.context import RunContext, WarmStartOptions
from distrec.tasks.next_item.fine_tuning import fine_tune
from distrec.tasks.next_item.model_specs import PRIMARY_METRIC
from distrec.tasks.next_item.preprocessing import PreparedSequenceData, prepare_sequence_data
from distrec.tasks.next_item.recommender import NextItemRecommender
from distrec.tasks.next_item.training_job import run_training_job
from distrec.tasks.results import TrainingResult


class NextItemTask(Task):
    required_columns = (USER, ITEM)
    optional_columns = (TIME, EVENT_TYPE, ORDER, QUANTITY)
    primary_metric = PRIMARY_METRIC
    higher_is_better = True

    def prepare_data(self, context: RunContext) -> PreparedSequenceData:
        return prepare_sequence_data(context)

    def train_model(self, context: RunContext) -> TrainingResult:
        return context.executor.run_training(partial(run_training_job, self.prepare_data(context)))

    def fine_tune_model(self, context: RunContext, options: WarmStartOptions) -> TrainingResult:
        prepared = prepare_sequence_data(context, options.base_model)
        return context.executor.run_training(partial(fine_tune, prepared, options))

    def load_recommender(self, artifact: ModelArtifact, device: torch.device) -> NextItemRecommender:
        return NextItemRecommender(artifact, device)

    def generate_demo_data(self) -> tuple[pa.Table, pa.Table]:
        return demo.generate_interactions()

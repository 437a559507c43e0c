"""The driver's data stages of a next-item run: from the read plan to shards, counts and graphs."""

from dataclasses import dataclass

import pyarrow as pa

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.config.run import Config
from distrec.core import telemetry
from distrec.data import interactions
from distrec.data.catalog import build_catalog
from distrec.data.schema.columns import ITEM, USER
from distrec.tasks.context import RunContext
from distrec.tasks.next_item import cooccurrence_graph, statistics
from distrec.tasks.next_item.dataset import SequenceDataset
from distrec.tasks.next_item.dataset_builder import prepare_dataset
from distrec.tasks.next_item.item_features import ItemFeatures
from distrec.training.checkpoint import CheckpointManager

# With `exclude_seen=auto`, seen items are recommended if this fraction of the validation targets are repeats.
REPEAT_RATE_THRESHOLD = 0.05


@dataclass(frozen=True)
class PreparedSequenceData:
    """The input of a training worker. Its size does not grow with the number of events or users."""

    config: Config
    summary: interactions.InteractionSummary
    catalog: pa.Table
    features: ItemFeatures
    dataset: SequenceDataset
    statistics_uri: str
    refit_statistics_uri: str | None
    exclude_seen: bool
    output_directory: str | None
    demo: bool
    checkpoints: CheckpointManager | None


def prepare_sequence_data(context: RunContext, base_model: ModelArtifact | None = None) -> PreparedSequenceData:
    """Run or reuse the data stages. `base_model` is the model to fine-tune, if any."""
    config, executor, cache_directory = context.config, context.executor, context.cache_directory
    events = context.get_interactions()
    items, items_key = build_catalog(executor, events, context.items, context.item_plan, cache_directory)
    features = ItemFeatures.from_catalog(items)
    if (graph := cooccurrence_graph.limit_graph_config(config.graph, len(items))) != config.graph:
        telemetry.log_message(
            f"To stay within graph.edges, an item keeps {graph.kept} edges, of up to {graph.reach} steps"
        )
        config = config.model_copy(update={"graph": graph})
    split_timestamps = context.get_split_timestamps(1 + config.split.test)
    item_ids, user_column = items[ITEM].combine_chunks(), context.events.columns[USER]
    dataset = prepare_dataset(executor, events, item_ids, user_column, split_timestamps, config, cache_directory)
    repeat_rate = dataset.target_counts["repeats"] / dataset.target_counts["labels"]
    exclude_seen = repeat_rate < REPEAT_RATE_THRESHOLD if config.exclude_seen == "auto" else config.exclude_seen
    if base_model:
        exclude_seen = base_model.manifest["exclude_seen"]

    if config.network.views != "whole" and not features.get_attribute_matrix().nnz:
        telemetry.log_message("No item has a category, so the personal view stays empty; --items gives categories")
    if config.exclude_seen == "auto" and not exclude_seen and not base_model:
        telemetry.log_message(
            f"{repeat_rate:.0%} of validation targets repeat an earlier item, so seen items stay in the lists"
        )

    def prepare_statistics(include_held_out: bool) -> str:
        return statistics.prepare_statistics(
            executor, dataset, features, items_key, include_held_out, config, cache_directory
        )

    return PreparedSequenceData(
        config=config,
        summary=events.summary,
        catalog=items,
        features=features,
        dataset=dataset,
        statistics_uri=prepare_statistics(include_held_out=False),
        refit_statistics_uri=prepare_statistics(include_held_out=True)
        if config.refit and context.output_directory
        else None,
        exclude_seen=exclude_seen,
        output_directory=context.output_directory,
        demo=context.demo,
        checkpoints=context.open_checkpoints(base_model),
    )

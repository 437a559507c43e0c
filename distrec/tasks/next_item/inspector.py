"""The next-item part of `distrec inspect`: a dry run of the decisions that `train` makes. Imports no PyTorch."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.run import Config
from distrec.core.errors import InputError
from distrec.data.interactions import InteractionSummary
from distrec.data.schema.columns import EVENT_TYPE, ITEM, ORDER, QUANTITY, TIME, USER
from distrec.data.schema.values import normalize_label
from distrec.tasks.next_item.dataset_builder import ShardBuilder, describe_heavy_users, select_split
from distrec.tasks.next_item.event_types import PARTIAL_RETURN, EventKind, classify_event_type
from distrec.tasks.next_item.log_profile import LogProfile, count_log_features, get_type_counts

# The split is tried on this many rows of each of the first shards. A smaller log is tried whole.
SAMPLED_ROWS, SAMPLED_SHARDS = 100_000, 16


class ShardSample(NamedTuple):
    features: Counter[str]
    rows: pa.Table | None


class NextItemInspector:
    def sample_shard(self, bucket: int, table: pa.Table) -> ShardSample:
        names = [name for name in (USER, ITEM, TIME, EVENT_TYPE, ORDER, QUANTITY) if name in table.column_names]
        rows = (
            table.select(names).take(pa.arange(0, min(len(table), SAMPLED_ROWS))) if bucket < SAMPLED_SHARDS else None
        )
        return ShardSample(count_log_features(table), rows)

    def describe_log(
        self, samples: Sequence[ShardSample], summary: InteractionSummary, user_column: str, config: Config
    ) -> dict[str, Any]:
        """Return `suits` and `notes`, the log's `task` and `split` where they can be determined, and its `returns`."""
        features = sum((sample.features for sample in samples), Counter[str]())
        tables = [sample.rows for sample in samples if sample.rows is not None]
        type_counts = get_type_counts(features)
        negative_names = {PARTIAL_RETURN, *map(normalize_label, config.events.negative)}
        return_count = sum(
            count
            for name, count in type_counts.items()
            if name in negative_names or classify_event_type(name) is EventKind.NEGATIVE
        )
        result: dict[str, Any] = {"suits": False, "notes": [], "task": None, "split": None, "returns": return_count}

        def count_targets(builder: ShardBuilder) -> Counter[str]:
            shards = (builder.build_shard(table, pc.unique(table[ITEM]))[1] for table in tables)
            return sum(map(builder.count_targets, shards), Counter[str]())

        try:
            profile = LogProfile.from_counts(features, summary, user_column, config.events)
            result |= {"task": profile.task.value, "notes": profile.describe_inferences()}
            builder, counts = select_split(profile, summary, config, [], count_targets)
        except InputError as error:
            return result | {"notes": [str(error), *result["notes"]]}
        if sum(map(len, tables)) == summary.event_count:
            result["notes"] += describe_heavy_users(builder, counts)
        return result | {"suits": True, "split": builder.split_config.by}

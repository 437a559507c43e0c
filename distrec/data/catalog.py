"""The item catalog: item metadata joined with the events' items by raw id. An item's index is its row."""

import hashlib
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core import storage, telemetry
from distrec.data import cache, ids, sources
from distrec.data.executor import DataExecutor
from distrec.data.interactions import ShardedInteractions, collect_distinct_items
from distrec.data.schema.columns import AVAILABLE, ITEM


def build_catalog(
    executor: DataExecutor,
    events: ShardedInteractions,
    item_metadata: pa.Table | None,
    item_plan: sources.ReadPlan | None,
    root: str,
) -> tuple[pa.Table, str]:
    """Return the catalog in hash order and a hash of its content. `item_metadata` was read from `item_plan`."""

    def write_items(directory: str) -> dict[str, int]:
        blocks = executor.flat_map(partial(_read_shard_items, events), events.summary.shards)
        item_ids = collect_distinct_items(blocks, events.summary.bucket_count)
        storage.write_table(
            storage.join(directory, "items.parquet"), pa.table({ITEM: item_ids.take(ids.argsort_by_hash(item_ids))})
        )
        return {"items": len(item_ids)}

    directory, _ = cache.get_or_build(root, "items", events.key, write_items)
    table = storage.read_table(storage.join(directory, "items.parquet"))
    if item_plan and item_metadata is not None:
        table = _join_item_metadata(item_plan, item_metadata, table[ITEM].combine_chunks())
    table = table.combine_chunks()
    return table, hashlib.sha256(storage.serialize_table(table)).hexdigest()


def get_availability(catalog: pa.Table) -> np.ndarray:
    """Return a boolean mask of the items that may be recommended."""
    if AVAILABLE not in catalog.column_names:
        return np.ones(len(catalog), bool)
    return catalog[AVAILABLE].fill_null(True).to_numpy().copy()


def _join_item_metadata(plan: sources.ReadPlan, item_metadata: pa.Table, event_item_ids: pa.Array) -> pa.Table:
    if len(missing_ids := sources.find_missing_items(plan, item_metadata[ITEM].combine_chunks(), event_item_ids)):
        telemetry.log_message(
            f"{len(missing_ids):,} of the events' {len(event_item_ids):,} items are not in the item file"
        )
    table = pa.concat_tables([item_metadata, pa.table({ITEM: missing_ids})], promote_options="default")
    return table.take(ids.argsort_by_hash(table[ITEM].combine_chunks()))


def _read_shard_items(events: ShardedInteractions, shard: int) -> Iterator[pa.Table]:
    yield pa.table({ITEM: pc.unique(events.read_shard(shard, [ITEM])[ITEM])})

"""Hot keys: user ids with more rows than one task can hold, such as a `guest` id shared by all visitors."""

from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data.executor import BlockDataset
from distrec.data.schema.columns import SKIPPED, USER

MAX_ROWS_PER_KEY = 4_000_000
SKIP_REASON = f"a user with over {MAX_ROWS_PER_KEY:,} rows"
# Candidates are found in a sample of one row in this many, and then counted exactly.
SAMPLING_INTERVAL = 200


def find_hot_keys(blocks: BlockDataset, row_count: int) -> dict[str, int]:
    """Return the row count of each user with more than `MAX_ROWS_PER_KEY` rows."""
    if row_count <= MAX_ROWS_PER_KEY:
        return {}
    sampled = sum(blocks.map_blocks(_count_sampled_users), Counter[str]())
    candidates = [user for user, count in sampled.items() if count * SAMPLING_INTERVAL > MAX_ROWS_PER_KEY / 2]
    counts = sum(blocks.map_blocks(partial(_count_user_rows, candidates)), Counter[str]()) if candidates else {}
    return {user: count for user, count in sorted(counts.items()) if count > MAX_ROWS_PER_KEY}


def mark_skipped(table: pa.Table, users: list[str]) -> pa.Table:
    """Mark the rows of `users` as skipped."""
    if not users:
        return table
    reasons = pc.coalesce(table[SKIPPED], pc.if_else(pc.is_in(table[USER], pa.array(users)), SKIP_REASON, None))
    return table.set_column(table.column_names.index(SKIPPED), SKIPPED, reasons)


def count_values(values: pa.ChunkedArray) -> Counter[str]:
    counted = pc.value_counts(values.drop_null())
    return Counter(dict(zip(counted.field(0).to_pylist(), counted.field(1).to_pylist(), strict=True)))


def _count_sampled_users(table: pa.Table) -> Counter[str]:
    counts = count_values(
        table[USER].take(np.random.default_rng(0).integers(len(table), size=len(table) // SAMPLING_INTERVAL))
    )
    return Counter(dict(counts.most_common(1000)))


def _count_user_rows(users: list[str], table: pa.Table) -> Counter[str]:
    return count_values(table[USER].filter(pc.and_(pc.is_in(table[USER], pa.array(users)), table[SKIPPED].is_null())))

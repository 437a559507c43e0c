"""The audit file, which lists the reviews and users that label fusion dropped."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distrec.artifacts.model_artifact import AUDIT_FILE
from distrec.core import storage
from distrec.data.schema.columns import ITEM, RATING, TEXT, TIME, USER
from distrec.data.writing import write_tables
from distrec.tasks.rating.dataset import RatingDataset
from distrec.tasks.rating.label_fusion import LabelFusionConfig
from distrec.tasks.rating.local_dataset import LocalRatingDataset
from distrec.tasks.rating.training_data import RatingTrainingData

AUDIT_SCHEMA = pa.schema(
    {
        "dropped": pa.string(),
        "reason": pa.string(),
        USER: pa.string(),
        ITEM: pa.string(),
        TIME: pa.timestamp("ns", "UTC"),
        RATING: pa.float64(),
        "sentiment": pa.float32(),
        "dropped_share": pa.float64(),
        TEXT: pa.string(),
    }
)


def write_audit_file(
    directory: str,
    dataset: RatingDataset,
    local_dataset: LocalRatingDataset,
    training_data: RatingTrainingData,
    rule: LabelFusionConfig,
) -> None:
    """Each worker writes its rows to temporary files, and rank 0 concatenates them one at a time."""
    distributed, chunk_uris = training_data.distributed, []
    for chunk_index, table in enumerate(_iter_audit_tables(dataset, local_dataset, training_data, rule)):
        chunk_uris.append(storage.join(directory, ".dropped", f"{distributed.rank}-{chunk_index}.parquet"))
        storage.write_table(chunk_uris[-1], table)
    chunk_uris = [chunk_uri for written in distributed.all_gather_object(chunk_uris) for chunk_uri in written]
    if distributed.rank == 0:
        write_tables(
            storage.join(directory, AUDIT_FILE),
            map(storage.read_table, chunk_uris) if chunk_uris else [AUDIT_SCHEMA.empty_table()],
        )
        storage.delete_path(storage.join(directory, ".dropped"))


def _iter_audit_tables(
    dataset: RatingDataset,
    local_dataset: LocalRatingDataset,
    training_data: RatingTrainingData,
    rule: LabelFusionConfig,
) -> Iterator[pa.Table]:
    rows, fused_labels = training_data.rows, training_data.get_fused_labels(rule)
    for segment in local_dataset.segments:
        in_segment = (rows.users >= segment.users.start) & (rows.users < segment.users.stop)
        reviews = rows[in_segment & fused_labels.dropped_reviews]
        if not len(reviews):
            continue
        events = dataset.events.read_shard(segment.shard_slice.shard).take(reviews.event_rows)
        dropped_fractions = fused_labels.dropped_fractions[reviews.users]
        event_columns = {name: events[name] for name in (USER, ITEM, TIME, RATING, TEXT) if name in events.column_names}
        reason = f"the review's score is {rule.mu:g} or more from its rating"
        yield _build_audit_table(
            "review", reason, event_columns | {"sentiment": reviews.scores, "dropped_share": dropped_fractions}
        )
        first_rows = np.flatnonzero(
            fused_labels.dropped_users[reviews.users] & (np.diff(reviews.users, prepend=-1) > 0)
        )
        if len(first_rows):
            reason = f"{rule.iota:.0%} or more of the user's reviews are dropped"
            yield _build_audit_table(
                "user", reason, {USER: events[USER].take(first_rows), "dropped_share": dropped_fractions[first_rows]}
            )


def _build_audit_table(entity: str, reason: str, columns: dict) -> pa.Table:
    row_count = len(columns[USER])
    columns = {name: pa.nulls(row_count) for name in AUDIT_SCHEMA.names} | columns
    return pa.table(columns | {"dropped": pa.repeat(entity, row_count), "reason": pa.repeat(reason, row_count)}).cast(
        AUDIT_SCHEMA
    )

"""The part of a `RatingDataset` that one worker holds in memory."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from distrec.core import arrays
from distrec.core.distributed import DistributedContext
from distrec.data import ids
from distrec.data.splits import HELD_OUT_SPLITS
from distrec.tasks.rating.dataset import RatingDataset, get_shard_uri
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.training.batch_sampler import ShardSlice, get_shard_slices


@dataclass(frozen=True)
class ShardSegment:
    """The ranges of local users and local rows that a slice of a shard occupies."""

    shard_slice: ShardSlice
    users: slice
    rows: slice


class LocalRatingDataset:
    """Users are indexed consecutively across the segments. `scores_directory` holds the sentiment scores."""

    def __init__(self, dataset: RatingDataset, scores_directory: str | None, distributed: DistributedContext) -> None:
        self.segments: list[ShardSegment] = []
        self.user_count = 0
        chunks, test_chunks, hashes, user_ids, refit_scores = [], [], [], [], []
        for shard_slice in get_shard_slices(dataset.shards, distributed.rank, distributed.world_size):
            shard = dataset.read_shard(shard_slice.shard)
            users = shard_slice.to_slice(shard.user_count)
            rows = slice(*np.searchsorted(shard.rows.users, [users.start, users.stop]).tolist())
            stored = arrays.read_arrays(get_shard_uri(scores_directory, shard_slice.shard)) if scores_directory else {}
            chunk = replace(shard.rows, scores=stored.get("training", shard.rows.scores))[rows]
            chunks.append(self._reindex_users(chunk, users))
            refit_scores.append(stored.get("all", shard.rows.scores)[rows])
            hashes.append(shard.user_ids["hash"][users])
            user_ids.append(ids.from_arrays(shard.user_ids)[users])
            if (test := dataset.read_test_shard(shard_slice.shard)) is not None:
                is_new = (test.users < 0) & (shard_slice.low == 0)
                test_chunks.append(
                    self._reindex_users(test[is_new | (test.users >= users.start) & (test.users < users.stop)], users)
                )
            first_row = self.segments[-1].rows.stop if self.segments else 0
            local_users = slice(self.user_count, self.user_count + len(hashes[-1]))
            self.segments.append(ShardSegment(shard_slice, local_users, slice(first_row, first_row + len(chunk))))
            self.user_count = local_users.stop
        self.rows = RatingColumns.concatenate(chunks)
        self.user_hashes = np.concatenate(hashes)
        self.user_ids = pa.concat_arrays(user_ids)
        self._refit_scores = np.concatenate(refit_scores)
        held_out = {
            name: self.rows[self.rows.rated & (self.rows.splits == split)] for name, split in HELD_OUT_SPLITS.items()
        }
        if dataset.test_directory:
            held_out["test"] = RatingColumns.concatenate([self.rows[:0], *test_chunks])
        self.held_out = {name: rows for name, rows in held_out.items() if dataset.counts[name]}

    def get_training_rows(self, include_held_out: bool) -> RatingColumns:
        rows = replace(self.rows, scores=self._refit_scores) if include_held_out else self.rows
        return rows[rows.get_training_mask(include_held_out)]

    def _reindex_users(self, rows: RatingColumns, users: slice) -> RatingColumns:
        return replace(rows, users=np.where(rows.users < 0, -1, rows.users + (self.user_count - users.start)))

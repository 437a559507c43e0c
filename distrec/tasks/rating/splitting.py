"""Deduplication of a shard's rows and their assignment to splits. Neither depends on the ratings' values."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distrec.config.run import SplitConfig
from distrec.data import ids
from distrec.data.splits import TEST, TRAIN, VALIDATION

FOLD_COUNT = 5
# The split id of an outlier user's rows, which are used for neither training nor evaluation.
EXCLUDED = 3


@dataclass(frozen=True)
class DuplicateReviews:
    """Rows with the same user, timestamp and text are duplicates of one review."""

    # Each row's review index, and for each review a hash that does not depend on its text.
    review_indices: np.ndarray
    hashes: np.ndarray

    @classmethod
    def from_rows(
        cls, users: np.ndarray, items: np.ndarray, times: np.ndarray, texts: pa.ChunkedArray | None
    ) -> DuplicateReviews:
        """`users` and `items` are the hashes of each row's ids. Each (user, item) pair must be unique."""
        pairs = ids.splitmix64(ids.splitmix64(users) ^ items)
        if texts is None:
            return cls(np.arange(len(pairs)), pairs)
        review_hashes = ids.splitmix64(ids.splitmix64(users ^ times) ^ ids.hash_ids(texts.fill_null("")))
        distinct, review_indices = np.unique(
            np.where(texts.is_valid().to_numpy(), review_hashes, pairs), return_inverse=True
        )
        hashes = np.full(len(distinct), np.iinfo(np.int64).max)
        np.minimum.at(hashes, review_indices, pairs)
        return cls(review_indices, hashes)

    def count_duplicates(self, mask: np.ndarray | None = None) -> np.ndarray:
        """For each row, the number of rows of its review, counting only those in `mask` if it is given."""
        return np.bincount(self.review_indices, mask)[self.review_indices]


def find_latest_rows(users: np.ndarray, items: np.ndarray, rated: np.ndarray) -> np.ndarray:
    """The index of each (user, item) pair's last rated row, or else of its last row. Rows must be in time order."""
    pairs = users.astype(np.int64) << 32 | items
    if np.diff(np.sort(pairs)).all():
        return np.arange(len(pairs))
    order = np.lexsort([rated, pairs])
    return np.sort(order[np.diff(pairs[order], append=-1) != 0])


def has_test_split(settings: SplitConfig) -> bool:
    return settings.test and not settings.test_file


def assign_random_splits(duplicates: DuplicateReviews, rated: np.ndarray, settings: SplitConfig) -> np.ndarray:
    """Each fold holds out a different range of review hashes. Unrated reviews go to the training split."""
    draws = ids.splitmix64(duplicates.hashes ^ ids.splitmix64(np.array([settings.seed]))) / 2.0**63
    position = ((draws - settings.fold / FOLD_COUNT) % 1)[duplicates.review_indices] / settings.share
    splits = np.select([position < 1, (position < 2) & has_test_split(settings)], [VALIDATION, TEST], TRAIN)
    return np.where(duplicates.count_duplicates(rated) > 0, splits, TRAIN).astype(np.uint8)

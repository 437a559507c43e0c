"""Ratings in columnar form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distrec.data.splits import TRAIN
from distrec.tasks.rating.splitting import EXCLUDED


@dataclass(frozen=True)
class RatingColumns:
    """Rows are sorted by user, then by time. NaN marks a missing value."""

    users: np.ndarray  # int32, index within a shard or a worker's local dataset; -1 if unknown
    items: np.ndarray  # int32, catalog index; -1 if unknown
    times: np.ndarray  # int64 nanoseconds, all 0 without times
    ratings: np.ndarray  # float64
    splits: np.ndarray  # uint8
    duplicate_counts: np.ndarray  # int32, the number of rows that duplicate this row's review
    propensities: np.ndarray  # float32, as supplied
    scores: np.ndarray  # float32, the review's sentiment score
    event_rows: np.ndarray  # int32, the row index in the shard of interactions

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, index: np.ndarray | slice) -> RatingColumns:
        if isinstance(index, np.ndarray) and index.dtype == bool:
            # Converted once; NumPy would otherwise scan the mask for each column.
            index = np.flatnonzero(index)
        return RatingColumns(**{name: column[index] for name, column in vars(self).items()})

    @classmethod
    def concatenate(cls, chunks: Sequence[RatingColumns]) -> RatingColumns:
        return cls(**{name: np.concatenate([vars(chunk)[name] for chunk in chunks]) for name in vars(chunks[0])})

    @property
    def rated(self) -> np.ndarray:
        return ~np.isnan(self.ratings)

    @property
    def scored(self) -> np.ndarray:
        return ~np.isnan(self.scores)

    @property
    def sample_weights(self) -> np.ndarray:
        """0 for an unrated row. The weights of a review's duplicates sum to 1."""
        return self.rated / self.duplicate_counts

    def get_training_mask(self, include_held_out: bool) -> np.ndarray:
        """True for rows of the training split or, with `include_held_out`, of any split."""
        return self.splits != EXCLUDED if include_held_out else self.splits == TRAIN

"""Item ages, bucketed into periods."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from distrec.core.arrays import NamedArrays
from distrec.core.distributed import DistributedContext
from distrec.data.schema.columns import DAY, SECOND
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.reductions import all_reduce_max, all_reduce_min

YEAR = 36_525 * DAY // 100
# The start of each period after the first: in years, or in twentieths of the maximum age if that is under 15 years.
PERIOD_STARTS = np.array([1, 3, 5, 8, 11, 15])
AGE_PERIOD_COUNT = len(PERIOD_STARTS) + 1
# The release time of an item with neither a release date nor a rating. Its age is always 0.
UNKNOWN_RELEASE_TIME = np.iinfo(np.int64).max


@dataclass(frozen=True)
class ItemAges:
    # One value per item, and a last one for an unknown item.
    release_times: np.ndarray
    period_starts: np.ndarray
    # The minimum and the maximum timestamp of the rows.
    first_time: int
    last_time: int

    @classmethod
    def from_rows(
        cls, rows: RatingColumns, catalog_release_times: np.ndarray, distributed: DistributedContext
    ) -> ItemAges:
        """Where `catalog_release_times` is `UNKNOWN_RELEASE_TIME`, the time of the item's first rating is used."""
        first_rating_times = np.full(len(catalog_release_times) + 1, UNKNOWN_RELEASE_TIME)
        np.minimum.at(first_rating_times, rows.items, rows.times)
        first_rating_times = all_reduce_min(distributed, first_rating_times)
        release_times = np.append(
            np.where(catalog_release_times == UNKNOWN_RELEASE_TIME, first_rating_times[:-1], catalog_release_times),
            UNKNOWN_RELEASE_TIME,
        )
        maxima = [
            rows.times.max(initial=-UNKNOWN_RELEASE_TIME),
            _compute_ages(release_times[rows.items], rows.times).max(initial=0),
        ]
        last_time, max_age = all_reduce_max(distributed, np.array(maxima, np.int64)).tolist()
        unit = YEAR if max_age >= PERIOD_STARTS[-1] * YEAR else max(1, max_age // 20)
        return cls(
            release_times,
            PERIOD_STARTS * (unit - unit % DAY if DAY <= unit < YEAR else unit),
            int(first_rating_times.min()),
            last_time,
        )

    @classmethod
    def from_arrays(cls, stored: NamedArrays) -> ItemAges:
        return cls(stored["births"], stored["starts"], *stored["span"].tolist())

    def to_arrays(self) -> NamedArrays:
        return {
            "births": self.release_times,
            "starts": self.period_starts,
            "span": np.array([self.first_time, self.last_time]),
        }

    def get_periods(self, items: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.searchsorted(
            self.period_starts, _compute_ages(self.release_times[items], times), side="right"
        ).astype(np.int32)

    def get_period_labels(self) -> list[str]:
        shortest = self.period_starts[0]
        name, unit = ("years", YEAR) if shortest == YEAR else ("days", DAY) if shortest >= DAY else ("seconds", SECOND)
        edges = [f"{edge:g}" for edge in (0, *self.period_starts / unit)]
        return [f"{low} to {high} {name}" for low, high in pairwise(edges)] + [f"{edges[-1]}+ {name}"]


def _compute_ages(release_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    # An age of centuries overflows a signed count of nanoseconds.
    return np.minimum((times - np.minimum(release_times, times)).astype(np.uint64), UNKNOWN_RELEASE_TIME).astype(
        np.int64
    )

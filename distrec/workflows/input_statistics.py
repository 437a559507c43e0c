"""Statistics of a retraining run's events, for the promotion gate and for the choice of the held-out events."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distrec.data.executor import DataExecutor
from distrec.data.interactions import ShardedInteractions, compute_user_offsets
from distrec.data.schema.columns import DAY, FILE, ITEM, ROW, TIME, USER

HOUR = DAY // 24
TIMESTAMP_SAMPLE_SIZE = 20_000
# A day is compared with this many days before it, and this many of the newest days can be checked.
REFERENCE_DAYS = 14
PROFILED_DAYS = 2 * REFERENCE_DAYS
# The watermark is at least this quantile of the timestamps.
MIN_WATERMARK_QUANTILE = 0.98
# Trailing activity below this fraction of the median rate is attributed to skewed clocks.
MIN_ACTIVITY_FRACTION = 0.05


class DailyProfiles(NamedTuple):
    """Counts for consecutive days, oldest first. Axes: D days, H hours of the UTC day.

    A day is a daily partition, in whichever time zone it is cut, or else a 24-hour window that ends a whole number
    of days before the watermark. A transition is a pair of consecutive items of one user.
    """

    event_counts_DH: np.ndarray
    transition_counts_D: np.ndarray
    # The transitions that occur more than once in their shard.
    repeated_counts_D: np.ndarray
    # The same count after the day's items are shuffled, which is its value under the null hypothesis of no order.
    shuffled_repeated_counts_D: np.ndarray
    # Among one random pair of events per event: those stored in time order, minus those stored in reverse order.
    concordant_counts_D: np.ndarray


@dataclass(frozen=True)
class InputStatistics:
    """Statistics of the events, without those of outlier users.

    Attributes:
        daily_counts: The number of events per UTC epoch day.
        watermark: The timestamp of the newest event, disregarding sparse later events from skewed clocks.
        trailing_user_count: An upper bound on the number of users with an event after `watermark`.
        new_event_count: The number of events after the current version's watermark.
        new_user_count: The number of users with such an event.
        sampled_timestamps: A sorted sample of those events' timestamps.
        profiles: Counts for at most `PROFILED_DAYS` days.
        last_day: The epoch day that labels the last of `profiles`.
    """

    daily_counts: Counter[int]
    watermark: int
    trailing_user_count: int
    new_event_count: int
    new_user_count: int
    sampled_timestamps: np.ndarray
    profiles: DailyProfiles
    last_day: int

    def get_suffix_start_time(self, event_count: float) -> int:
        """Return the timestamp at which the newest `event_count` events start, approximately."""
        fraction_before = 1 - min(event_count / self.new_event_count, 1)
        return int(self.sampled_timestamps[int(len(self.sampled_timestamps) * fraction_before)])

    def count_events_before(self, timestamp: int) -> float:
        return self.new_event_count * float(np.mean(self.sampled_timestamps < timestamp))


def compute_input_statistics(
    executor: DataExecutor, events: ShardedInteractions, previous_watermark: int, partition_days: np.ndarray | None
) -> InputStatistics:
    """`partition_days` has the epoch day of each input file, or is None unless the input has daily partitions."""
    shards, min_watermark = events.summary.shards, events.get_time_quantile(MIN_WATERMARK_QUANTILE)
    sample_size = max(100, TIMESTAMP_SAMPLE_SIZE // len(shards))
    scans = executor.map_tasks(partial(_scan_shard, events, previous_watermark, min_watermark, sample_size), shards)
    active_users = sum((scan.hourly_user_counts for scan in scans), Counter[int]())
    last_hour = _find_last_active_period(active_users, min_watermark // HOUR, periods_per_day=24)
    watermark = max(min_watermark, *(scan.hourly_max_timestamps.get(last_hour, min_watermark) for scan in scans))
    end_time = (last_hour + 1) * HOUR
    last_day = get_day_label(end_time) if partition_days is None else int(partition_days.max())
    file_ages = None if partition_days is None else last_day - partition_days
    profiles = executor.map_tasks(partial(_profile_shard, events, end_time, file_ages), shards)
    totals = [np.sum(counts, axis=0) for counts in zip(*profiles, strict=True)]
    # The oldest day with events may be incomplete.
    first_index = int(np.argmax(totals[0].any(axis=1))) + 1
    return InputStatistics(
        daily_counts=sum((scan.daily_counts for scan in scans), Counter[int]()),
        watermark=watermark,
        trailing_user_count=sum(count for hour, count in active_users.items() if hour > last_hour),
        new_event_count=sum(scan.new_event_count for scan in scans),
        new_user_count=sum(scan.new_user_count for scan in scans),
        sampled_timestamps=np.sort(np.concatenate([scan.sampled_timestamps for scan in scans])),
        profiles=DailyProfiles(*(counts[first_index:] for counts in totals)),
        last_day=last_day,
    )


def get_day_label(end_time: int) -> int:
    """The UTC epoch day that has most of the 24 hours before `end_time`."""
    return (end_time - DAY // 2) // DAY


def find_quantile_day(daily_counts: Counter[int], quantile: float) -> int:
    days = sorted(daily_counts)
    return int(np.quantile(days, quantile, weights=[daily_counts[day] for day in days], method="inverted_cdf"))


def clamp_watermark(timestamp: int, daily_counts: Counter[int]) -> int:
    """Limit the newest `timestamp` to the last active day, for a version that has no recorded watermark."""
    min_day = find_quantile_day(daily_counts, MIN_WATERMARK_QUANTILE)
    return min(timestamp, (_find_last_active_period(daily_counts, min_day, periods_per_day=1) + 1) * DAY - 1)


def _find_last_active_period(counts: Counter[int], min_period: int, periods_per_day: int) -> int:
    """Return the period, from `min_period` on, after which `counts` stay below the minimum rate on average.

    This is the maximum of a cumulative sum with negative drift, so a quiet night or an outage that is followed by
    normal activity does not end the search.
    """
    daily_counts = Counter[int]()
    for period, count in counts.items():
        if 0 <= (age := (min_period - period) // periods_per_day) < REFERENCE_DAYS:
            daily_counts[age] += count
    min_rate = MIN_ACTIVITY_FRACTION * np.median(list(daily_counts.values()) or [0]) / periods_per_day
    periods = np.array([min_period, *sorted(period for period in counts if period > min_period)])
    surplus = np.cumsum([counts[period] for period in periods]) - min_rate * (periods - min_period)
    return int(periods[surplus.argmax()])


class _ShardScan(NamedTuple):
    daily_counts: Counter[int]
    # By epoch hour, from `REFERENCE_DAYS` before the minimum watermark on.
    hourly_user_counts: Counter[int]
    hourly_max_timestamps: dict[int, int]
    new_event_count: int
    new_user_count: int
    sampled_timestamps: np.ndarray


def _scan_shard(
    events: ShardedInteractions, previous_watermark: int, min_watermark: int, sample_size: int, shard: int
) -> _ShardScan:
    table, is_first_of_user = _read_shard(events, shard, [TIME])
    times = table[TIME].to_numpy()
    hours = times // HOUR
    is_recent = hours > min_watermark // HOUR - 24 * REFERENCE_DAYS
    is_first_of_hour = is_first_of_user | (hours != np.roll(hours, 1))
    descending_times = np.sort(times[is_recent])[::-1]
    recent_hours, last_indices = np.unique(descending_times // HOUR, return_index=True)
    new_times = np.sort(times[times > previous_watermark])
    sample_indices = np.linspace(0, len(new_times) - 1, min(len(new_times), sample_size)).astype(np.int64)
    return _ShardScan(
        daily_counts=_count_values(times // DAY),
        hourly_user_counts=_count_values(hours[is_recent & is_first_of_hour]),
        hourly_max_timestamps=dict(zip(recent_hours.tolist(), descending_times[last_indices].tolist(), strict=True)),
        new_event_count=len(new_times),
        new_user_count=int(np.sum(times[np.roll(is_first_of_user, -1)] > previous_watermark)),
        sampled_timestamps=new_times[sample_indices],
    )


def _profile_shard(
    events: ShardedInteractions, end_time: int, file_ages: np.ndarray | None, shard: int
) -> DailyProfiles:
    """`file_ages` has the days from each file's partition to the newest. Without it, days end at `end_time`."""
    table, is_first_of_user = _read_shard(events, shard, [TIME, ITEM, FILE, ROW])
    times, files = table[TIME].to_numpy(), table[FILE].to_numpy().astype(np.int64)
    ages = (end_time // HOUR - 1 - times // HOUR) // 24 if file_ages is None else file_ages[files]
    days = PROFILED_DAYS - 1 - ages
    is_profiled = (days >= 0) & (days < PROFILED_DAYS)
    hour_indices = (days * 24 + times // HOUR % 24)[is_profiled]

    items = table[ITEM].combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
    source_keys = np.roll(items, 1) << 32
    all_transitions = np.sort((source_keys | items)[~is_first_of_user])
    rng = np.random.default_rng(shard)
    rows, shuffled_rows = _pair_rows_within_days(days, is_profiled & ~is_first_of_user, rng)
    first, second = _pair_rows_within_days(days, is_profiled, rng)
    positions = (files << 40) + table[ROW].to_numpy()
    concordances = np.sign(positions[first] - positions[second]) * np.sign(times[first] - times[second])

    def count_repeated(target_items: np.ndarray) -> np.ndarray:
        keys = source_keys[rows] | target_items
        occurrences = np.searchsorted(all_transitions, keys, "right") - np.searchsorted(all_transitions, keys)
        # A transition is not a repeat of itself.
        return np.bincount(days[rows], occurrences > (target_items == items[rows]), PROFILED_DAYS)

    return DailyProfiles(
        event_counts_DH=np.bincount(hour_indices, minlength=PROFILED_DAYS * 24).reshape(-1, 24),
        transition_counts_D=np.bincount(days[rows], minlength=PROFILED_DAYS),
        repeated_counts_D=count_repeated(items[rows]),
        shuffled_repeated_counts_D=count_repeated(items[shuffled_rows]),
        concordant_counts_D=np.bincount(days[first], concordances, PROFILED_DAYS),
    )


def _pair_rows_within_days(
    days: np.ndarray, mask: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `mask`, and a random permutation of them that keeps each one's day."""
    rows = np.flatnonzero(mask)
    rows = rows[np.argsort(days[rows], kind="stable")]
    return rows, rows[np.lexsort([rng.random(len(rows)), days[rows]])]


def _read_shard(events: ShardedInteractions, shard: int, columns: list[str]) -> tuple[pa.Table, np.ndarray]:
    """Return the rows of all but the outlier users, and a mask of each user's first row."""
    table = events.read_shard(shard, [USER, *columns])
    if events.summary.outlier_users:
        table = table.filter(~np.isin(table[USER], list(events.summary.outlier_users)))
    is_first_of_user = np.zeros(len(table), bool)
    is_first_of_user[compute_user_offsets(table)[:-1]] = True
    return table, is_first_of_user


def _count_values(values: np.ndarray) -> Counter[int]:
    distinct_values, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(distinct_values.tolist(), counts.tolist(), strict=True)))

"""The promotion gate's checks of the events, which run before training."""

import math
from collections import Counter
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any

import numpy as np

from distrec.config.operations import GateConfig
from distrec.data.interactions import InteractionSummary
from distrec.data.schema.columns import DAY
from distrec.workflows.input_statistics import REFERENCE_DAYS, DailyProfiles, InputStatistics, find_quantile_day
from distrec.workflows.promotion_gate import MAX_REFUSED_NIGHTS, FailedCheck

# A difference of fewer standard deviations than this is attributed to chance.
Z_THRESHOLD = 4
# Days before this quantile of the events have expired. What remains of them is late or has a skewed clock.
EXPIRED_QUANTILE = 0.02
# An input that suddenly has fewer days than this has lost them by a fault, and not by expiry.
MIN_RETENTION_DAYS = 7
# A gap is a window of this many hours with under this fraction of its expected events.
GAP_HOURS, MAX_GAP_FRACTION = 6, 0.1
# A window is checked only if it is expected to have this many events, and this fraction of the day's.
MIN_WINDOW_EVENTS, MIN_WINDOW_FRACTION = 30, 0.1
# A gap may be an outage, and the newest partition may be incomplete at every run. Neither can be repaired.
MAX_GAP_NIGHTS = 3
# A day with few events is a holiday if rows are stored in time order (Kendall's tau), if its distribution over the
# hours is the usual one (Kuiper's statistic), and if it has this fraction of a quiet day's events.
MIN_KENDALL_TAU, MAX_KUIPER_DISTANCE, MIN_HOLIDAY_FRACTION = 0.7, 0.3, 0.2
# Above this ratio of duplicate rows to events, the input's files overlap by design.
OVERLAP_DUPLICATE_RATIO = 0.25


def check_history(
    statistics: InputStatistics, previous_counts: Counter[int], time_range: tuple[int, int], settings: GateConfig
) -> Iterator[FailedCheck]:
    """Compare the events with `previous_counts`, the current version's events per UTC day, ignoring expired days."""
    counts = statistics.daily_counts
    days = [day for day in previous_counts if time_range[0] <= day * DAY <= time_range[1] - DAY + 1]
    if not days or not settings.least_size:
        return
    first_day = find_quantile_day(counts, EXPIRED_QUANTILE)
    # A partition overlaps two UTC days unless it is cut at midnight UTC, so expiry may leave both incomplete.
    retained_days = [day for day in days if day > first_day + 1] or [day for day in days if day >= first_day]
    event_count, previous_count = (sum(each[day] for day in retained_days) for each in (counts, previous_counts))
    day_count = statistics.watermark // DAY + 1 - first_day
    previous_first_day = find_quantile_day(previous_counts, EXPIRED_QUANTILE)
    previous_day_count = sum(day >= previous_first_day for day in days)
    if event_count < settings.least_size * previous_count:
        reason = (
            f"the input has {event_count:,} events on the days for which the current version had {previous_count:,}, "
            "which is below gate.least_size"
        )
        yield FailedCheck("history", reason, MAX_REFUSED_NIGHTS)
    elif day_count < MIN_RETENTION_DAYS and 2 * day_count < previous_day_count:
        reason = f"the number of days in the input fell from {previous_day_count:,} to {day_count}"
        yield FailedCheck("history", reason, MAX_REFUSED_NIGHTS)


def check_duplicates(
    summary: InteractionSummary, statistics: InputStatistics, previous_summary: dict[str, Any]
) -> Iterator[FailedCheck]:
    """Detect a repeated export. `previous_summary` is the `data` section of the current version's `metrics.json`."""
    previous_count = previous_summary["duplicates"]
    previous_ratio = previous_count / previous_summary["events"]
    if previous_ratio > OVERLAP_DUPLICATE_RATIO:
        tolerance = previous_count
    else:
        day_totals = statistics.profiles.event_counts_DH.sum(1)[-REFERENCE_DAYS:]
        half_day = min(_get_quiet_count(day_totals), day_totals[-1]) / 2 if len(day_totals) else 0
        noise = Z_THRESHOLD * math.sqrt(previous_count) + (previous_ratio + 0.01) * statistics.new_event_count
        tolerance = max(half_day, MIN_WINDOW_EVENTS) + noise
    if summary.duplicate_count - previous_ratio * summary.event_count > tolerance:
        reason = (
            f"{summary.duplicate_count:,} rows are duplicates, against {previous_count:,} in the current version's "
            "input, as if an export was written twice"
        )
        yield FailedCheck("duplicates", reason, MAX_REFUSED_NIGHTS)


def check_new_days(statistics: InputStatistics, previous_last_day: int, settings: GateConfig) -> Iterator[FailedCheck]:
    """Compare each day after `previous_last_day`, the current version's newest, with the `REFERENCE_DAYS` before it."""
    profiles = statistics.profiles
    totals = profiles.event_counts_DH.sum(1)
    for age in reversed(range(min(statistics.last_day - previous_last_day, REFERENCE_DAYS, len(totals) - 1))):
        index = len(totals) - 1 - age
        day = date(1970, 1, 1) + timedelta(statistics.last_day - age)
        reference = slice(max(0, index - REFERENCE_DAYS), index)
        max_fraction = min(MAX_GAP_FRACTION, settings.least_day)
        if gap := _find_gap(profiles.event_counts_DH[index], profiles.event_counts_DH[reference], max_fraction):
            if age == 0:
                yield FailedCheck("gap", f"{day} {gap}", MAX_GAP_NIGHTS)
            else:
                # A day without any event may be a holiday, which must not cost more than one night.
                yield FailedCheck(f"gap {day}", f"{day} {gap}", MAX_GAP_NIGHTS - 1 if totals[index] else 1)
        if age == 0 and (quiet_count := _find_shortfall(profiles, reference, settings.least_day)):
            reason = f"{day} has {totals[index]:,} events, under gate.least_day of a quiet day's {quiet_count:,}"
            yield FailedCheck("volume", reason, MAX_GAP_NIGHTS)
        if _has_lost_order(profiles, index, reference):
            reason = f"the items of {day} no longer follow from each user's previous item, as if they were shuffled"
            yield FailedCheck(f"order {day}", reason, MAX_REFUSED_NIGHTS)


def _get_quiet_count(totals: np.ndarray) -> int:
    """The second smallest of two weeks' totals, which is a weekend's and is robust to one broken day."""
    return int(np.sort(totals)[int(len(totals) > 7)])


def _find_shortfall(profiles: DailyProfiles, reference: slice, min_fraction: float) -> int | None:
    """Return a quiet day's total if the newest day is far below it, and could have been cut short.

    If rows are stored in time order, truncation changes the distribution over the hours, and a holiday does not.
    In any other order the two look alike, so the first such day is refused. A second one is a lasting drop.
    """
    counts_H, reference_DH = profiles.event_counts_DH[-1], profiles.event_counts_DH[reference]
    total, reference_totals = counts_H.sum(), reference_DH.sum(1)
    quiet_count = min(_get_quiet_count(reference_totals), reference_totals[-1] or math.inf)
    if total >= min_fraction * quiet_count or quiet_count - total <= Z_THRESHOLD * math.sqrt(quiet_count):
        return None
    kendall_tau = profiles.concordant_counts_D[reference].sum() / reference_totals.sum()
    kuiper_distance = np.ptp(np.cumsum(counts_H / max(total, 1) - reference_DH.sum(0) / reference_totals.sum()))
    is_whole = abs(kendall_tau) >= MIN_KENDALL_TAU and kuiper_distance <= MAX_KUIPER_DISTANCE
    return None if is_whole and total >= MIN_HOLIDAY_FRACTION * quiet_count else int(quiet_count)


def _find_gap(counts_H: np.ndarray, reference_DH: np.ndarray, max_fraction: float) -> str | None:
    """Describe the busiest window of hours in which the day has almost no events, at the level of its other hours."""
    window_counts_H, reference_windows_DH = (
        sum(np.roll(counts, -offset, axis=-1) for offset in range(GAP_HOURS)) for counts in (counts_H, reference_DH)
    )
    usual_H = np.sort(reference_windows_DH, axis=0)[len(reference_DH) // 4]
    # Opening hours may depend on the weekday.
    if len(same_weekday_DH := np.asarray(reference_windows_DH)[::-1][6::7]):
        usual_H = np.minimum(usual_H, same_weekday_DH.max(axis=0))
    is_busy_H = usual_H >= max(MIN_WINDOW_EVENTS, MIN_WINDOW_FRACTION * usual_H.sum() / GAP_HOURS)
    level = np.max(window_counts_H / np.maximum(usual_H, 1), where=is_busy_H, initial=0)
    expected_H = usual_H * (level if MIN_HOLIDAY_FRACTION <= level < 1 else 1)
    is_gap_H = is_busy_H & (expected_H >= MIN_WINDOW_EVENTS) & (window_counts_H < max_fraction * expected_H)
    if not is_gap_H.any():
        return None
    hour = int(np.argmax(expected_H * is_gap_H))
    return (
        f"has {np.asarray(window_counts_H)[hour]:,} events from {hour:02}:00 to {(hour + GAP_HOURS) % 24:02}:00 UTC, "
        f"where {expected_H[hour]:,.0f} are expected, as if it was cut short"
    )


def _has_lost_order(profiles: DailyProfiles, index: int, reference: slice) -> bool:
    """Whether the day's transitions repeat hardly more often than shuffled ones, unlike the reference days'."""
    counts = np.maximum(profiles.transition_counts_D, 1)
    repeat_rates, shuffled_rates = profiles.repeated_counts_D / counts, profiles.shuffled_repeated_counts_D / counts
    lifts = repeat_rates - shuffled_rates
    usual_lift, usual_rate = np.median(lifts[reference]), np.median(repeat_rates[reference])
    variance = 2 * usual_rate * (1 - usual_rate) / counts[index]
    has_lost_lift = lifts[index] < usual_lift / 3 and usual_lift - lifts[index] > Z_THRESHOLD * math.sqrt(variance)
    # A promotion of a few items removes the lift too, but it raises the repeat rate.
    has_lost_repeats = repeat_rates[index] < usual_rate - usual_lift / 2
    return bool(counts[index] >= MIN_WINDOW_EVENTS and usual_lift > 0 and has_lost_lift and has_lost_repeats)

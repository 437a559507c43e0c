"""Infer what kind of log the events are: whether they form orders or sessions, and whether their times are real."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.next_item import EventTypesConfig
from distrec.data.interactions import InteractionSummary, compute_user_offsets
from distrec.data.schema.columns import DAY, EVENT_TYPE, ITEM, ORDER, QUANTITY, TIME
from distrec.tasks.next_item.event_types import (
    PARTIAL_RETURN,
    RETURN,
    UNTYPED,
    EventKind,
    EventTypeVocabulary,
    classify_event_type,
)
from distrec.tasks.next_item.orders import NO_ORDER, encode_order_ids

# Without order ids, purchases with equal timestamps form orders if, on average over users, this fraction of them is
# tied. Review and rating logs reach 0.6 but never repeat an item, so a log with repeats has a lower threshold.
MIN_TIED_FRACTION, MIN_TIED_FRACTION_WITH_REPEATS = 0.85, 0.5
# Fractions of the users: with more than one timestamp, with a repeated item, and with more than one order.
MIN_MULTI_TIME_USERS, MIN_REPEATING_USERS, MIN_RETURNING_USERS = 0.2, 0.05, 0.05
# Timestamps are positions if this fraction of the gaps is equal, or if all of them are before 1980.
MIN_EQUAL_GAP_FRACTION, MIN_REAL_TIME = 0.99, 3652 * DAY
# Users are sessions if this fraction of them lasts less than a day, and less than this fraction of the log.
MIN_SHORT_USERS, MAX_SESSION_SPAN_FRACTION = 0.9, 0.05
# A customer who returns less than this fraction of a purchase, such as its damaged units, has kept the item.
MIN_RETURNED_FRACTION = 0.5
# Per-user fractions are summed in fixed point, so that the sum does not depend on the sharding.
_FRACTION_SCALE = 1000


class EvaluationTask(StrEnum):
    """What a held-out request asks for. The values are stored in `metrics.json`."""

    NEXT_ITEM = "next-item"
    NEXT_ORDER = "next-order"
    SESSION_PREFIXES = "session-prefixes"
    CART_COMPLETION = "cart-completion"
    NEW_ITEMS = "new-items"


@dataclass(frozen=True)
class TimeProfile:
    """How a model reads the times of a request. The defaults describe a model of format 1.

    Attributes:
        has_real_times: False where the log's timestamps are absent or only encode positions.
        resolution: A day if all timestamps are at midnight, else 1 nanosecond.
        next_visit_time: The default request time: a day after the newest event, or 0 without timestamps.
    """

    has_real_times: bool = False
    resolution: int = 1
    next_visit_time: int = 0

    @property
    def has_timestamps(self) -> bool:
        return self.next_visit_time != 0

    @classmethod
    def from_manifest(cls, entry: dict[str, Any] | None) -> TimeProfile:
        return cls(entry["real"], entry["resolution"], entry["next_visit"]) if entry else cls()

    def to_manifest(self) -> dict[str, Any]:
        return {"real": self.has_real_times, "resolution": self.resolution, "next_visit": self.next_visit_time}


@dataclass(frozen=True)
class LogProfile:
    """The meaning of a log's events.

    Attributes:
        event_types: The role of each event type.
        times: The meaning of the timestamps.
        task: The task of the primary metric.
        has_order_ids: Whether orders are given by `order_id`, as opposed to equal timestamps or not at all.
        is_chronological: Whether timestamps are comparable between users, which a time split requires.
        negative_event_count: The number of returns, refunds and removals.
        ignored_event_count: The number of impressions, of partial returns and of events in `events.ignore`.
    """

    event_types: EventTypeVocabulary
    times: TimeProfile
    task: EvaluationTask
    has_order_ids: bool
    is_chronological: bool
    negative_event_count: int
    ignored_event_count: int

    @classmethod
    def from_counts(
        cls, counts: Counter[str], summary: InteractionSummary, user_column: str, config: EventTypesConfig
    ) -> LogProfile:
        """Infer the profile from the sum of `count_log_features` over all shards.

        `user_column` is the input's own name for the column of user ids.
        """
        type_counts, quantiles = get_type_counts(counts), summary.time_quantiles
        order_names = [] if config.orders is False else list(_select_counts(counts, "order_lines"))
        has_order_ids = bool(order_names)
        if not has_order_ids and quantiles and (_has_baskets(counts) if config.orders == "auto" else config.orders):
            order_names = [name for name in type_counts if _is_purchase_or_untyped(name)] or list(type_counts)
        event_types = EventTypeVocabulary.from_counts(type_counts, config, order_names)

        gap_count = counts["gaps"] + (0 if event_types.has_orders else counts["zero_gaps"])
        equal_gap_count = max(_select_counts(counts, "gap").values(), default=0)
        has_equal_gaps = gap_count and (not counts["gaps"] or equal_gap_count >= MIN_EQUAL_GAP_FRACTION * gap_count)
        has_real_times = bool(quantiles) and quantiles[-1] >= MIN_REAL_TIME and not has_equal_gaps
        resolution = DAY if has_real_times and not counts["not_midnight"] else 1
        times = TimeProfile(has_real_times, resolution, quantiles[-1] + DAY if quantiles else 0)

        has_short_users = bool(quantiles) and _has_short_users(counts, quantiles[-1] - quantiles[0])
        has_repeats = counts["repeating_users"] > MIN_REPEATING_USERS * counts["multi_event_users"]
        if event_types.order_mask[: event_types.target_type_count].all():
            returning_users = counts["multi_order_users" if has_order_ids else "multi_time_buyers"]
            is_next_order = returning_users >= MIN_RETURNING_USERS * summary.user_count
            task = EvaluationTask.NEXT_ORDER if is_next_order else EvaluationTask.CART_COMPLETION
        elif re.search("session", user_column, re.IGNORECASE) or (has_short_users and has_repeats):
            task = EvaluationTask.SESSION_PREFIXES
        else:
            task = EvaluationTask.NEXT_ITEM
        return cls(
            event_types,
            times,
            task,
            has_order_ids,
            is_chronological=has_real_times or has_short_users,
            negative_event_count=sum(
                type_counts[name] for name in event_types.names[event_types.positive_type_count :]
            ),
            ignored_event_count=sum(count for name, count in type_counts.items() if name not in event_types.names),
        )

    def describe_inferences(self) -> list[str]:
        """The inferences that differ from a plain sequence of events, as messages for `train` and `inspect`."""
        event_types, messages = self.event_types, []
        if not self.times.has_timestamps:
            messages.append("The events have no times, so the file's order is taken as theirs")
        elif not self.times.has_real_times:
            messages.append("The timestamps are evenly spaced or before 1980, so they are read as positions")
        if event_types.has_orders:
            source = "the same order_id" if self.has_order_ids else "the same user and time"
            messages.append(f"Lines with {source} form an order; events.orders=false reads them one by one")
        if self.task is EvaluationTask.SESSION_PREFIXES:
            messages.append("Each user is a session")
        if event_types.target_type_count < event_types.positive_type_count:
            targets = ", ".join(map(repr, event_types.names[: event_types.target_type_count]))
            messages.append(f"Predicting {targets}; other events are input only")
        if self.negative_event_count:
            messages.append(f"{self.negative_event_count:,} returns, refunds and removals count against their items")
        if self.ignored_event_count:
            ignored = ", ".join(map(repr, event_types.ignored_names))
            messages.append(f"Ignoring {self.ignored_event_count:,} events of the types {ignored}")
        return messages


def read_event_types(table: pa.Table) -> pa.DictionaryArray:
    """The type name of each row of a shard. A row with a negative quantity is a return, whatever its `event_type`."""
    names = (
        table[EVENT_TYPE].fill_null(UNTYPED)
        if EVENT_TYPE in table.column_names
        else pa.chunked_array([pa.repeat(UNTYPED, len(table))])
    )
    if QUANTITY in table.column_names and (is_return := table[QUANTITY].to_numpy() < 0).any():
        names = pc.if_else(is_return, pc.if_else(_find_partial_returns(table), PARTIAL_RETURN, RETURN), names)
    return names.combine_chunks().dictionary_encode()


def _find_partial_returns(table: pa.Table) -> np.ndarray:
    """Per row, whether it returns less than `MIN_RETURNED_FRACTION` of its user's latest purchase of the item."""
    keys = _encode_user_items(table)
    order = np.argsort(keys, kind="stable")
    keys, quantities = keys[order], table[QUANTITY].to_numpy()[order]
    purchases = np.maximum.accumulate(np.where(quantities > 0, np.arange(len(keys)), 0))
    is_partial = np.empty(len(keys), bool)
    is_partial[order] = (keys[purchases] == keys) & (-quantities < MIN_RETURNED_FRACTION * quantities[purchases])
    return is_partial


def _encode_user_items(table: pa.Table) -> np.ndarray:
    """An int64 per row, with the user's index in the high 32 bits and a code of the item in the low."""
    lengths = np.diff(compute_user_offsets(table))
    item_codes = table[ITEM].combine_chunks().dictionary_encode().indices.to_numpy()
    return np.repeat(np.arange(len(lengths)), lengths) << 32 | item_codes


def count_log_features(table: pa.Table) -> Counter[str]:
    """Additive statistics of one shard, whose rows are sorted by user and time. Keys are `name` or `name:value`."""
    offsets, types = compute_user_offsets(table), read_event_types(table)
    type_names, type_codes = types.dictionary.to_pylist(), types.indices.to_numpy()
    item_keys = _encode_user_items(table)
    counts = _count_values("type", type_codes, type_names)
    counts["multi_event_users"] = int((np.diff(offsets) > 1).sum())
    counts["repeating_users"] = _count_users_with_duplicates(item_keys)
    if ORDER in table.column_names:
        order_keys = encode_order_ids(table[ORDER])
        has_order = order_keys != NO_ORDER
        keys, codes = (item_keys >> 32 << 32 | order_keys)[has_order], type_codes[has_order]
        for code in np.unique(codes):
            if line_count := int((codes == code).sum()) - len(np.unique(keys[codes == code])):
                counts[f"order_lines:{type_names[code]}"] = line_count
        counts["multi_order_users"] = _count_users_with_duplicates(np.unique(keys) >> 32 << 32)
    if TIME in table.column_names:
        timestamps = table[TIME].to_numpy()
        is_purchase = np.array([_is_purchase_or_untyped(name) for name in type_names])[type_codes]
        counts += _count_time_features(offsets, timestamps)
        counts += _count_basket_features(item_keys[is_purchase], timestamps[is_purchase])
    return counts


def get_type_counts(counts: Counter[str]) -> dict[str, int]:
    """The number of events of each type, from the result of `count_log_features`."""
    return _select_counts(counts, "type")


def _count_time_features(offsets: np.ndarray, timestamps: np.ndarray) -> Counter[str]:
    gaps = np.delete(np.diff(timestamps), offsets[1:-1] - 1)
    spans = (timestamps[offsets[1:] - 1] - timestamps[offsets[:-1]])[np.diff(offsets) > 1]
    counts = _count_values("span_bits", np.frexp(spans)[1], list(map(str, range(65))))
    counts.update(gaps=int((gaps > 0).sum()), zero_gaps=int((gaps == 0).sum()))
    counts["not_midnight"] = int(np.count_nonzero(timestamps % DAY))
    if counts["gaps"]:
        # A value that nearly all gaps have is their median.
        median_gap = np.quantile(gaps[gaps > 0], 0.5, method="lower")
        counts[f"gap:{median_gap}"] = int((gaps == median_gap).sum())
    return counts


def _count_basket_features(item_keys: np.ndarray, timestamps: np.ndarray) -> Counter[str]:
    """Statistics of the users with several purchases. `item_keys` holds the user index in its high 32 bits."""
    user_indices = item_keys >> 32
    is_new_time = np.ones(len(timestamps) + 1, bool)
    is_new_time[1:-1] = (np.diff(user_indices) > 0) | (np.diff(timestamps) > 0)
    lengths = np.bincount(user_indices)
    tied_counts = np.bincount(user_indices[~(is_new_time[:-1] & is_new_time[1:])], minlength=len(lengths))
    order = np.argsort(item_keys, kind="stable")
    is_repeat = (np.diff(item_keys[order]) == 0) & (np.diff(timestamps[order]) > 0)
    return Counter(
        buyers=int((lengths > 1).sum()),
        tied_fractions=int((_FRACTION_SCALE * tied_counts // np.maximum(lengths, 1)).sum()),
        multi_time_buyers=int((np.bincount(user_indices[is_new_time[:-1]]) > 1).sum()),
        repeating_buyers=len(np.unique(user_indices[order[1:][is_repeat]])),
    )


def _has_baskets(counts: Counter[str]) -> bool:
    buyers = max(1, counts["buyers"])
    has_repeats = counts["repeating_buyers"] >= MIN_REPEATING_USERS * buyers
    min_tied_fraction = MIN_TIED_FRACTION_WITH_REPEATS if has_repeats else MIN_TIED_FRACTION
    has_ties = counts["tied_fractions"] >= min_tied_fraction * _FRACTION_SCALE * buyers
    return has_ties and counts["multi_time_buyers"] >= MIN_MULTI_TIME_USERS * buyers


def _has_short_users(counts: Counter[str], log_span: int) -> bool:
    max_span = min(DAY, MAX_SESSION_SPAN_FRACTION * log_span)
    short_users = sum(
        count for bits, count in _select_counts(counts, "span_bits").items() if 2 ** int(bits) <= max_span
    )
    return short_users > MIN_SHORT_USERS * counts["multi_event_users"]


def _is_purchase_or_untyped(name: str) -> bool:
    return name == UNTYPED or classify_event_type(name) is EventKind.PURCHASE


def _count_users_with_duplicates(keys: np.ndarray) -> int:
    """The number of distinct high 32 bits among the values that occur more than once in `keys`."""
    keys = np.sort(keys)
    return len(np.unique(keys[1:][keys[1:] == keys[:-1]] >> 32))


def _count_values(prefix: str, codes: np.ndarray, names: list[str]) -> Counter[str]:
    return Counter({f"{prefix}:{names[code]}": int(count) for code, count in enumerate(np.bincount(codes)) if count})


def _select_counts(counts: Mapping[str, int], prefix: str) -> dict[str, int]:
    return {key.removeprefix(f"{prefix}:"): count for key, count in counts.items() if key.startswith(f"{prefix}:")}

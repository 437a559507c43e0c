"""Features of a request that do not depend on the candidate. They tell this visit from the next one."""

import numpy as np

from distrec.core.arrays import lengths_to_offsets
from distrec.core.jit import jit
from distrec.data.schema.columns import DAY
from distrec.tasks.next_item.reranker.context import RequestContext

# The kernel writes them by their position in this tuple. A feature that needs an unknown time is 0.
REQUEST_FEATURE_NAMES = (
    "has_gap",
    "log_gap_days",
    "gap_decay_30_minutes",
    "gap_decay_day",
    "gap_decay_30_days",
    "is_cart",
    "log_cart_size",
    "is_cart_only",
    "log_order_count",
    "log_mean_order_size",
    "repeat_rate",
    "is_last_event_purchase",
    "log_orders_of_last_day",
    "log_last_gap_days",
    "same_day_gap_rate",
    "log_span_days",
)


def compute_request_features(context: RequestContext) -> np.ndarray:
    """A float32 row of `REQUEST_FEATURE_NAMES` per request."""
    windows, (order_ages, is_positive) = context.windows, context.order_ages
    sequences = windows.sequences
    features = np.zeros((len(windows), len(REQUEST_FEATURE_NAMES)), np.float32)
    _write_request_features(
        lengths_to_offsets(windows.lengths),
        order_ages,
        is_positive,
        sequences.real_timestamps[windows.event_indices],
        windows.request_times,
        windows.is_order_open,
        np.diff(context.repeat_scores.indptr),
        context.vocabulary.purchase_mask[sequences.event_types[windows.ends - 1]],
        features,
    )
    return features


@jit
def _write_request_features(
    offsets: np.ndarray,
    order_ages: np.ndarray,
    is_positive: np.ndarray,
    timestamps: np.ndarray,
    request_times: np.ndarray,
    is_order_open: np.ndarray,
    distinct_item_counts: np.ndarray,
    is_last_event_purchase: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(out)):
        features, last_time = out[row], timestamps[offsets[row + 1] - 1]
        if request_times[row] and last_time:
            gap = max(request_times[row] - last_time, 0) / DAY
            features[0], features[1] = 1, np.log1p(gap)
            features[2], features[3], features[4] = np.exp(-48 * gap), np.exp(-gap), np.exp(-gap / 30)
        event_count = order_count = last_order_size = last_day_order_count = gap_count = same_day_gap_count = 0
        later_age, later_time = -1, last_time
        for token in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            if not is_positive[token]:
                continue
            event_count += 1
            last_order_size += order_ages[token] == 0
            if order_ages[token] == later_age:
                continue
            order_count, later_age, time = order_count + 1, order_ages[token], timestamps[token]
            if time and last_time:
                last_day_order_count += last_time - time < DAY
                features[15] = np.log1p(max(last_time - time, 0) / DAY)
                if order_count > 1:
                    gap_count += 1
                    same_day_gap_count += later_time - time < DAY
                    if gap_count == 1:
                        features[13] = np.log1p(max(later_time - time, 0) / DAY)
                later_time = time
        if is_order_open[row]:
            features[5], features[6], features[7] = 1, np.log1p(last_order_size), order_count == 1
        features[8], features[9] = np.log1p(order_count), np.log(max(event_count, 1) / max(order_count, 1))
        features[10] = (event_count - distinct_item_counts[row]) / max(event_count, 1)
        features[11], features[12] = is_last_event_purchase[row], np.log1p(last_day_order_count)
        features[14] = (same_day_gap_count + 0.5) / (gap_count + 1)

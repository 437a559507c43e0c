"""The time between two events, or between an event and a request, as the bucket that an encoder embeds."""

import numpy as np

from distrec.core.jit import jit
from distrec.data.schema.columns import DAY, SECOND

UNKNOWN_GAP, SAME_ORDER = 0, 1
# Saved models depend on these bounds.
_BOUNDS = np.array([60 * SECOND, 600 * SECOND, 3600 * SECOND, DAY // 4, *(DAY * 2 ** np.arange(10))])
GAP_BUCKET_COUNT = len(_BOUNDS) + 3


@jit
def get_gap_bucket(earlier: int, later: int, is_same_order: bool) -> int:
    """A timestamp of 0 is unknown."""
    if is_same_order:
        return SAME_ORDER
    if earlier == 0 or later == 0:
        return UNKNOWN_GAP
    bucket = SAME_ORDER + 1
    for bound in _BOUNDS:
        bucket += later - earlier >= bound
    return bucket


@jit
def get_request_buckets(last_times: np.ndarray, request_times: np.ndarray, is_order_open: np.ndarray) -> np.ndarray:
    buckets = np.empty(len(last_times), np.int64)
    for index in range(len(buckets)):
        buckets[index] = get_gap_bucket(last_times[index], request_times[index], is_order_open[index])
    return buckets

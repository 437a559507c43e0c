"""Candidates and features from the user's own events on an item, over the whole history.

Axes: B requests, C candidates, V items, F features.
"""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from distrec.core.arrays import lengths_to_offsets
from distrec.core.devices import to_device
from distrec.core.jit import jit
from distrec.data.schema.columns import DAY
from distrec.inference.filters import ScoreEntries
from distrec.tasks.next_item.model import NextItemModel
from distrec.tasks.next_item.reranker.context import FORCED_BOOST, CandidateItems, RequestContext
from distrec.tasks.next_item.reranker.history_features import index_candidates

# The most candidates that are the user's own items, as a fraction of all.
MAX_OWN_FRACTION = 2 / 3
# All are transformed by log(1 + x). The kernel writes the history's by their position in this tuple.
_HISTORY_FEATURES = (
    "own_count",
    "own_last_order",
    "own_orders_0.6",
    "own_orders_0.9",
    "own_half_life_hour",
    "own_half_life_20_days",
    "own_half_life_90_days",
    "own_share_of_orders",
    "own_purchases",
    "own_minor_types",
    "own_negatives",
    "is_own",
    "orders_since_last",
    "days_since_last",
    "is_last_event_purchase",
    "order_rate_since_first",
    "days_since_first",
    "order_rate",
    "mean_interval_days",
    "intervals_since_last",
)
_ITEM_FEATURES = ("user_count", "repeat_rate")
_NEGATIVE, _PURCHASE, _MINOR = 1, 2, 3


class OwnItemFeatures:
    """The feature group of a model that recommends seen items."""

    feature_names: ClassVar[tuple[str, ...]] = _HISTORY_FEATURES + _ITEM_FEATURES

    def __init__(self, model: NextItemModel, device: torch.device) -> None:
        self.device = device
        user_counts_V2, vocabulary = model.statistics.relations.user_counts_V2, model.config.types
        assert user_counts_V2 is not None
        user_counts, repeat_user_counts = user_counts_V2.T
        mean_rate = repeat_user_counts.sum() / max(1, user_counts.sum())
        repeat_rates = (repeat_user_counts + 10 * mean_rate) / (user_counts + 10)
        self.item_features_VF = to_device(np.log1p(np.stack([user_counts, 10 * repeat_rates], axis=1)), device)
        codes = np.arange(len(vocabulary.names))
        conditions = [
            codes >= vocabulary.positive_type_count,
            vocabulary.purchase_mask,
            codes != vocabulary.default_code,
        ]
        self.type_kinds = np.select(conditions, [_NEGATIVE, _PURCHASE, _MINOR], 0)

    def compute_boosts(self, context: RequestContext, candidate_count: int) -> list[ScoreEntries]:
        """Make the user's own items candidates. Beyond `MAX_OWN_FRACTION`, those that `repeat` ranks first."""
        scores = context.repeat_scores
        rows = np.repeat(np.arange(scores.shape[0]), np.diff(scores.indptr))
        ranks = np.arange(len(rows)) - scores.indptr[rows]
        entries = np.lexsort([-scores.data, rows])[ranks < MAX_OWN_FRACTION * candidate_count]
        boosts = np.full(len(entries), 4 * FORCED_BOOST, np.float32)
        return [ScoreEntries(*map(torch.from_numpy, (rows[entries], scores.indices[entries], boosts)))]

    def extract_features(self, context: RequestContext, candidates: CandidateItems) -> list[Tensor]:
        windows = context.windows
        sequences, events = windows.sequences, windows.event_indices
        timestamps = sequences.real_timestamps[events]
        offsets = lengths_to_offsets(windows.lengths)
        now = np.maximum(windows.request_times, timestamps[offsets[1:] - 1])[windows.window_indices]
        order_starts, order_ends = sequences.get_order_bounds(events)
        features_BCF = np.zeros((*candidates.items.shape, len(_HISTORY_FEATURES)), np.float32)
        _compute_history_features(
            windows.item_ids,
            offsets,
            # The lines of an open order get the age -1.
            context.order_ages[0] - windows.is_order_open[windows.window_indices],
            np.where(timestamps != 0, np.maximum(now - timestamps, 0) / DAY, 0),
            self.type_kinds[sequences.event_types[events]],
            order_ends - order_starts,
            candidates.items,
            len(self.item_features_VF),
            features_BCF,
        )
        return [to_device(features_BCF, self.device).add_(1).log_(), self.item_features_VF[candidates.items_BC]]


@jit
def _compute_history_features(
    items: np.ndarray,
    offsets: np.ndarray,
    order_ages: np.ndarray,
    day_ages: np.ndarray,
    kinds: np.ndarray,
    order_sizes: np.ndarray,
    candidates: np.ndarray,
    item_count: int,
    out: np.ndarray,
) -> None:
    """Write `_HISTORY_FEATURES`. The five arrays after `offsets`, like `items`, have one entry per token."""
    columns = np.zeros(item_count, np.int32)
    for row in range(len(candidates)):
        index_candidates(candidates[row], columns)
        order_count = order_ages[offsets[row]] + 1
        for token in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            age, days = order_ages[token], day_ages[token]
            if not columns[items[token]] or age < 0:
                continue
            features = out[row, columns[items[token]] - 1]
            if kinds[token] == _NEGATIVE:
                features[10] += 1
                continue
            if not features[0]:
                features[11], features[12], features[13] = 1, age + 1, days
                features[14] = kinds[token] == _PURCHASE
            weight = 0.9**age
            features[0] += 1
            features[1] += age == 0
            features[2] += 0.6**age
            features[3] += weight
            features[4] += 0.5 ** (24 * days)
            features[5] += 0.5 ** (days / 20)
            features[6] += 0.5 ** (days / 90)
            features[7] += 10 * weight / order_sizes[token]
            features[8] += weight * (kinds[token] == _PURCHASE)
            features[9] += weight * (kinds[token] == _MINOR)
            # The oldest event writes these last.
            features[15], features[16], features[17] = (
                10 * features[0] / (age + 2),
                days,
                10 * features[0] / order_count,
            )
            if features[0] > 1:
                features[18] = max(days - features[13], 0) / (features[0] - 1)
                features[19] = min(features[13] / (features[18] + 1), 5)
        for item in candidates[row]:
            columns[item] = 0

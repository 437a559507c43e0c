"""Explanations of recommended items. Axes: B requests, K ranks, E ablated events."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.arrays import expand_ranges
from distrec.data.sequences import SequenceWindows
from distrec.inference.batching import get_batch_size, split_batches
from distrec.inference.top_k import RecommendOptions
from distrec.tasks.next_item.top_k_recommender import TopKRecommender

ABLATED_EVENT_COUNT = 20
REPORTED_EVENT_COUNT = 3
# No model reads further back than this, and a history may be a million events long.
MAX_HISTORY_LENGTH = 2048


def explain_recommendations(
    recommender: TopKRecommender,
    windows: SequenceWindows,
    items_BK: np.ndarray,
    options: RecommendOptions,
    item_ids: pa.Array,
) -> dict[str, pa.Array]:
    """Columns with one entry per element of `items_BK`. They are null for an empty window."""
    unknown_BK = np.repeat(windows.lengths == 0, items_BK.shape[1])
    contributions = recommender.model.compute_score_contributions(windows, items_BK)
    columns = {f"share_{name}": pa.array(values.ravel(), mask=unknown_BK) for name, values in contributions.items()}

    deltas_BKE = np.zeros((*items_BK.shape, ABLATED_EVENT_COUNT), np.float32)
    deltas_BKE[windows.lengths == 1, :, 0] = 1
    has_multiple_events = windows.lengths > 1
    if has_multiple_events.any():
        deltas_BKE[has_multiple_events] = _compute_ablation_deltas(
            recommender,
            windows[has_multiple_events].take_last(MAX_HISTORY_LENGTH),
            items_BK[has_multiple_events],
            options,
        )
    for index, ages_BK in enumerate(
        np.argsort(-deltas_BKE, axis=2, kind="stable").transpose(2, 0, 1)[:REPORTED_EVENT_COUNT]
    ):
        contributes = np.take_along_axis(deltas_BKE, ages_BK[:, :, None], axis=2).ravel() > 0
        events = pa.array((windows.ends[:, None] - 1 - ages_BK).ravel(), mask=~contributes)
        columns[f"because_{index + 1}"] = item_ids.take(pc.take(windows.sequences.item_ids, events))
    return columns


def _compute_ablation_deltas(
    recommender: TopKRecommender, windows: SequenceWindows, items_BK: np.ndarray, options: RecommendOptions
) -> np.ndarray:
    """The decrease of each item's score when one event is removed, by the number of later events."""
    scores_BK = recommender.score_items(windows, items_BK, options)
    deltas_BKE = np.zeros((*items_BK.shape, ABLATED_EVENT_COUNT), np.float32)
    ages, rows = expand_ranges(np.zeros(len(windows), np.int64), np.minimum(windows.lengths, ABLATED_EVENT_COUNT))
    for batch in split_batches(len(rows), get_batch_size(recommender.item_count)):
        row, age = rows[batch], ages[batch]
        copies = windows[row]
        keep_mask = copies.event_indices != (copies.ends - 1 - age)[copies.window_indices]
        sequences = windows.sequences.select_events(copies.event_indices, copies.lengths)
        # An open order of one line is no longer open without it.
        is_order_open = copies.is_order_open & ~((age == 0) & windows.sequences.order_starts[copies.ends - 1])
        without = replace(
            sequences.filter_events(keep_mask).to_windows(),
            request_times=copies.request_times,
            is_order_open=is_order_open,
        )
        deltas_BKE[row, :, age] = scores_BK[row] - recommender.score_items(without, items_BK[row], options)
    return deltas_BKE

"""The metrics of a held-out split: accuracy overall and on subsets, and measures of popularity bias."""

from typing import Any

import numpy as np
import pyarrow as pa

from distrec.data.schema.columns import ITEM, TITLE
from distrec.tasks.next_item.evaluator import (
    LabelRanks,
    RankingResults,
    compute_accuracy_metrics,
    compute_per_target_metric,
)
from distrec.tasks.next_item.log_profile import LogProfile

HISTORY_LENGTH_BINS = (1, 3, 5, 10, 20, 50)
HEAD_DECILES = 2


def summarize_results(results: RankingResults, popularity: np.ndarray, profile: LogProfile) -> dict[str, Any]:
    """`popularity` is each item's number of training events."""
    ranks, deciles = results.ranks, compute_popularity_deciles(popularity)
    is_head = deciles[results.label_item_ids] >= 10 - HEAD_DECILES
    label_masks = {"new": ~results.is_repeat, "repeat": results.is_repeat, "head": is_head, "tail": ~is_head}
    subsets = {name: ranks.select_labels(mask) for name, mask in label_masks.items()}
    if profile.times.has_timestamps:
        subsets["same_time"] = ranks.select_requests(results.is_same_time)
        subsets["later"] = ranks.select_requests(~results.is_same_time)
    length_bins = np.searchsorted(HISTORY_LENGTH_BINS, results.history_lengths, side="right") - 1
    counts = results.recommendation_counts
    recommended_fractions = np.bincount(deciles, counts, 10) / max(1, counts.sum())
    label_fractions = np.bincount(deciles[results.label_item_ids], minlength=10) / len(results.label_item_ids)
    metrics = {
        **compute_accuracy_metrics(ranks),
        "targets": len(ranks),
        "coverage@10": float((counts > 0).mean()),
        "gini@10": compute_gini(counts),
        "popularity_distance@10": float(np.abs(recommended_fractions - label_fractions).sum() / 2),
        "subsets": {name: summarize_subset(subset) for name, subset in subsets.items() if len(subset)},
        "by_history_length": {
            _format_length_bin(index): summarize_subset(ranks.select_requests(length_bins == index))
            for index in np.unique(length_bins)
        },
        "popularity_deciles": {"recommended": recommended_fractions.tolist(), "taken": label_fractions.tolist()},
    }
    if profile.event_types.target_type_count > 1:
        metrics["by_event_type"] = {
            profile.event_types.names[code]: summarize_subset(ranks.select_requests(results.event_types == code))
            for code in np.unique(results.event_types)
        }
    return metrics


def summarize_subset(ranks: LabelRanks) -> dict[str, float]:
    means = {name: float(compute_per_target_metric(ranks, name).mean()) for name in ("recall@10", "ndcg@10")}
    return {"targets": len(ranks), **means}


def get_most_recommended(results: RankingResults, catalog: pa.Table, count: int = 10) -> list[dict[str, Any]]:
    """The `count` most recommended items, each with the fraction of the requests that have it in their top 10."""
    item_ids = np.argsort(-results.recommendation_counts, kind="stable")[:count]
    table = catalog.select([name for name in (ITEM, TITLE) if name in catalog.column_names]).take(item_ids)
    return table.append_column("share", [results.recommendation_counts[item_ids] / len(results.ranks)]).to_pylist()


def compute_popularity_deciles(popularity: np.ndarray) -> np.ndarray:
    """Each item's decile among the items with events, from 0 (least popular) to 9. Items without events are in 0."""
    deciles, observed_count = np.zeros(len(popularity), np.int64), np.count_nonzero(popularity)
    observed_items = np.argsort(-popularity, kind="stable")[:observed_count]
    deciles[observed_items] = 9 - np.arange(observed_count) * 10 // observed_count
    return deciles


def compute_gini(counts: np.ndarray) -> float:
    """The Gini coefficient: 0 for equal `counts`, and near 1 where a few items have all."""
    weights = 2 * np.arange(1, len(counts) + 1) - len(counts) - 1
    return float(weights @ np.sort(counts).astype(np.float64) / (len(counts) * max(1, int(counts.sum()))))


def _format_length_bin(index: int) -> str:
    low = HISTORY_LENGTH_BINS[index]
    return f"{low}+" if low == HISTORY_LENGTH_BINS[-1] else f"{low}-{HISTORY_LENGTH_BINS[index + 1] - 1}"

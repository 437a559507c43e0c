"""Label fusion: a rating r and its review's sentiment score s are combined into one regression target."""

from dataclasses import dataclass

import numpy as np

from distrec.tasks.rating.rating_columns import RatingColumns


@dataclass(frozen=True)
class LabelFusionConfig:
    """None disables a step. The field names are config keys, and are stored in the manifest and the metrics."""

    # The sample weight of a row that has s but no r.
    fill: float | None = None
    # The weight of s in the target if `|s - r| < mu`.
    epsilon: float | None = None
    # A review is dropped if `|s - r| >= mu`.
    mu: float | None = None
    # A user is dropped if at least this fraction of their reviews is dropped.
    iota: float | None = None


@dataclass(frozen=True)
class FusedLabels:
    # Per row. A row without a target has the sample weight 0.
    targets: np.ndarray
    sample_weights: np.ndarray
    # The weight of s in the target.
    score_weights: np.ndarray
    filled: np.ndarray
    dropped_reviews: np.ndarray
    # Per user, with a last entry for an unknown user: the number of rated reviews, and the dropped fraction of them.
    review_counts: np.ndarray
    dropped_fractions: np.ndarray
    dropped_users: np.ndarray


def fuse_labels(rows: RatingColumns, user_count: int, rule: LabelFusionConfig, min_reviews: int) -> FusedLabels:
    rated, scored = rows.rated, rows.scored
    ratings, scores = np.nan_to_num(rows.ratings), np.nan_to_num(rows.scores).astype(np.float64)
    filled = scored & ~rated & bool(rule.fill)
    dropped = rated & scored & (np.abs(scores - ratings) >= (rule.mu or np.inf))
    score_weights = np.select([filled, rated & scored & ~dropped], [1, rule.epsilon or 0], 0)

    # Duplicates of a review count as one review.
    review_counts, dropped_counts = (
        np.bincount(rows.users, mask / rows.duplicate_counts, user_count + 1).round(6)
        for mask in (rated & scored, dropped)
    )
    dropped_fractions = dropped_counts / np.maximum(review_counts, 1e-9)
    return FusedLabels(
        targets=score_weights * scores + (1 - score_weights) * ratings,
        sample_weights=(rated + filled * (rule.fill or 0.0)) / rows.duplicate_counts,
        score_weights=score_weights,
        filled=filled,
        dropped_reviews=dropped,
        review_counts=review_counts,
        dropped_fractions=dropped_fractions,
        dropped_users=(review_counts >= min_reviews) & (dropped_fractions >= (rule.iota or np.inf)),
    )

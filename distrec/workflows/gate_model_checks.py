"""The promotion gate's checks of a model: its accuracy, and the recommendations that it would serve."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.artifacts.registry import UNDECIDED
from distrec.config.operations import GateConfig
from distrec.data.catalog import get_availability
from distrec.data.schema.columns import ITEM
from distrec.evaluation.intervals import compute_paired_interval
from distrec.inference.recommender import Recommender
from distrec.tasks.results import TrainingResult
from distrec.workflows.promotion_gate import MAX_REFUSED_NIGHTS, FailedCheck

# As fractions of the current version's lead over the trivial baseline: the loss that is always tolerated, the further
# loss that is expected if all of its events have expired, and the further loss accepted after `MAX_REFUSED_NIGHTS`.
NON_INFERIORITY_MARGIN, MARGIN_PER_EXPIRED_FRACTION, MAX_ACCEPTED_LOSS = 0.02, 0.5, 0.1
SAMPLED_USERS, SAMPLED_LIST_LENGTH = 200, 10
# The fractions of the current version's available items, mean list length and distinct items that must remain.
MIN_AVAILABLE_FRACTION, MIN_LENGTH_FRACTION, MIN_DISTINCT_FRACTION = 0.5, 0.8, 1 / 3


def check_user_count(user_count: int, settings: GateConfig) -> Iterator[FailedCheck]:
    if user_count < settings.least_users:
        reason = (
            f"{user_count:,} users have events that can be held out, and gate.least_users is {settings.least_users:,}"
        )
        yield FailedCheck("users", reason, verdict=UNDECIDED)


def measure_scores(result: TrainingResult) -> dict[str, Any]:
    """The mean held-out metric of each model, and the new model's paired gain over each of the others."""
    sign = -1 if result.primary_metric == "mse" else 1
    values = {"new": result.metric_values} | result.reference_values
    return {
        "metric": result.primary_metric,
        "baseline_name": result.metrics["baseline"]["name"],
        "users": len(np.unique(result.user_indices)),
        "targets": len(result.metric_values),
        **{name: float(model_values.mean()) for name, model_values in values.items()},
        "gain": {
            name: asdict(compute_paired_interval(sign * (result.metric_values - reference), result.user_indices))
            for name, reference in result.reference_values.items()
        },
    }


def check_scores(
    scores: dict[str, Any], previous_scores: dict[str, Any], expired_fraction: float
) -> Iterator[FailedCheck]:
    """Test the new model for non-inferiority to the current version, and compare it with the trivial baseline.

    Args:
        scores: The result of `measure_scores`.
        previous_scores: The same from the current version's own gate, or empty.
        expired_fraction: The fraction of the current version's events that the input no longer has.
    """
    trivial = _get_trivial_key(scores)
    if "current" in scores:
        current_gain, lead = scores["gain"]["current"], abs(scores["current"] - scores[trivial])
        margin = lead * (NON_INFERIORITY_MARGIN + MARGIN_PER_EXPIRED_FRACTION * expired_fraction)
        if current_gain["high"] < -margin:
            is_small_loss = current_gain["mean"] > -margin - MAX_ACCEPTED_LOSS * lead
            reason = f"the model is worse than the current version: {_format_comparison(scores, 'current')}"
            yield FailedCheck("current", reason, MAX_REFUSED_NIGHTS if is_small_loss else None)
    gain = scores["gain"][trivial]
    previous_gain = previous_scores.get("gain", {}).get(_get_trivial_key(previous_scores), {}).get("mean", 0)
    if previous_gain < 0:
        # An operator has promoted a version that was behind the baseline.
        has_failed = gain["high"] < previous_gain
    else:
        # On meaningless data a model ties with the baseline, and is ahead by chance half of the time.
        has_failed = gain["mean"] < 0 or (gain["low"] <= 0 and gain["high"] < previous_gain / 2)
    if has_failed:
        reason = f"the model is no better than the trivial baseline: {_format_comparison(scores, trivial)}"
        yield FailedCheck("baseline", reason)


def describe_scores(scores: dict[str, Any]) -> str:
    """The reason of a passed verdict."""
    baseline = f"{scores['baseline']:.4f} for the baseline {scores['baseline_name']}"
    if "current" in scores:
        return f"no worse than the current version: {_format_comparison(scores, 'current')}, and {baseline}"
    return f"{scores['metric']} {scores['new']:.4f} against {baseline}"


def _get_trivial_key(scores: dict[str, Any]) -> str:
    """`baseline` is the best simple baseline. A task reports `trivial` too if that may be a personalized one."""
    return "trivial" if "trivial" in scores else "baseline"


def _format_comparison(scores: dict[str, Any], name: str) -> str:
    return f"{scores['metric']} {scores['new']:.4f} against {scores[name]:.4f}"


def check_availability(items: pa.Table, previous_catalog: pa.Table | None) -> Iterator[FailedCheck]:
    """Compare the item file `items` with the current version's catalog."""
    is_available = get_availability(items)
    previous = pa.table({ITEM: pa.array([], pa.string())}) if previous_catalog is None else previous_catalog
    previous_ids = previous[ITEM].filter(get_availability(previous))
    if not is_available.any():
        change = f"fell from {len(previous_ids):,} to 0" if len(previous_ids) else "is 0"
        yield FailedCheck("no items", f"the number of available items in the item file {change}")
        return
    # Items that come and go do not count, only those that the item file has switched to unavailable.
    withdrawn_count = pc.is_in(previous_ids, items[ITEM].filter(~is_available)).to_numpy().sum()
    if max(is_available.sum(), len(previous_ids) - withdrawn_count) < MIN_AVAILABLE_FRACTION * len(previous_ids):
        reason = (
            f"the number of available items fell from {len(previous_ids):,} to {is_available.sum():,}: "
            f"the item file marks {withdrawn_count:,} of them unavailable"
        )
        yield FailedCheck("availability", reason, MAX_REFUSED_NIGHTS)


def measure_recommendations(model: Recommender) -> dict[str, Any]:
    """The mean length and the distinct items of a sample of lists. A shard's first users are a random sample."""
    users = model.users.get_user_ids(model.users.shards[0])[:SAMPLED_USERS]
    recommendations = model.recommend(users, k=SAMPLED_LIST_LENGTH)
    return {
        "users": len(users),
        "mean_length": len(recommendations) / max(len(users), 1),
        "distinct_items": pc.count_distinct(recommendations[ITEM]).as_py(),
    }


def check_recommendations(sample: dict[str, Any], previous_sample: dict[str, Any] | None) -> Iterator[FailedCheck]:
    """Both arguments are results of `measure_recommendations`. `previous_sample` is the current version's."""
    if sample["users"] and not sample["mean_length"]:
        yield FailedCheck("empty lists", f"the lists of all {sample['users']:,} sampled users are empty")
    if previous_sample is None:
        return
    if sample["mean_length"] < MIN_LENGTH_FRACTION * previous_sample["mean_length"]:
        reason = (
            f"a sampled list has {sample['mean_length']:.1f} of {SAMPLED_LIST_LENGTH} items on average, "
            f"against {previous_sample['mean_length']:.1f} with the current version"
        )
        yield FailedCheck("list length", reason, MAX_REFUSED_NIGHTS)
    user_ratio = min(1, sample["users"] / max(previous_sample["users"], 1))
    if sample["distinct_items"] < MIN_DISTINCT_FRACTION * user_ratio * previous_sample["distinct_items"]:
        reason = (
            f"the lists of {sample['users']:,} sampled users have {sample['distinct_items']:,} distinct items, "
            f"against {previous_sample['distinct_items']:,} with the current version"
        )
        yield FailedCheck("list variety", reason, MAX_REFUSED_NIGHTS)

"""Statistics of an input, its inferred schema, and the models that it suits. Nothing is written."""

import contextlib
import pkgutil
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.run import Config
from distrec.core.errors import InputError
from distrec.data import sources
from distrec.data.executor import DataExecutor
from distrec.data.profile import DatasetProfile, compute_profile
from distrec.data.schema import columns as c
from distrec.runtime import startup
from distrec.runtime.local_data import LocalDataExecutor
from distrec.tasks.model_registry import get_model_spec

OPTIONAL_COLUMNS = (c.TIME, c.EVENT_TYPE, c.ORDER, c.QUANTITY, c.RATING, c.TEXT, c.PROPENSITY)
LENGTH_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


def inspect_input(config: Config) -> dict[str, Any]:
    if config.data.events is None:
        raise InputError("no events to inspect: pass --events URI")
    plan = sources.plan_events(config.data.events, config, (c.USER, c.ITEM), OPTIONAL_COLUMNS)
    item_plan = sources.plan_items(config.data.items, config) if config.data.items else None
    item_metadata = sources.read_planned_items(item_plan) if item_plan else None
    inspector = pkgutil.resolve_name(get_model_spec(config.model).task.inspector)()
    with _open_executor(config, plan) as executor:
        data_profile = compute_profile(executor, plan, config.data.shard_rows, inspector.sample_shard)
    item_file = _describe_item_file(item_plan, item_metadata, data_profile.items) if item_plan else None
    summary, counts = data_profile.summary, data_profile.counts
    lowest, mean, highest = data_profile.ratings or (None, None, None)
    times = summary.time_quantiles
    log = inspector.describe_log(data_profile.shard_samples, summary, plan.columns[c.USER], config)
    return {
        "files": len(plan.files),
        "columns": plan.get_column_mapping(),
        "ignored_columns": plan.get_ignored_columns(),
        "rows": summary.row_count,
        "skipped": summary.skipped,
        "duplicates": summary.duplicate_count,
        "events": summary.event_count,
        "users": summary.user_count,
        "items": len(data_profile.items),
        "first_time": _format_timestamp(times[0]) if times else None,
        "last_time": _format_timestamp(times[-1]) if times else None,
        "history_lengths": {
            name: data_profile.get_length_quantile(quantile) for name, quantile in LENGTH_QUANTILES.items()
        },
        "repeats": counts["repeat"],
        "tied_times": counts["tied"],
        "event_types": summary.event_types,
        "returns": log["returns"],
        "task": log["task"],
        "split": log["split"],
        "ratings": counts[c.RATING],
        "min_rating": lowest,
        "mean_rating": mean,
        "max_rating": highest,
        "reviews": counts[c.TEXT],
        "propensities": counts[c.PROPENSITY],
        "crawlers": summary.outlier_users,
        "item_file": item_file,
        "models": {
            "mabsrec": _format_next_item_verdict(log, item_file),
            "sctd": _check_rating_suitability(data_profile),
        },
    }


def _open_executor(config: Config, plan: sources.ReadPlan) -> contextlib.AbstractContextManager[DataExecutor]:
    # A config for training may request GPUs and workers, which counting does not need.
    config = config.model_copy(update={"workers": 1, "device": "cpu"})
    if startup.should_run_locally(config, plan.size):
        return contextlib.nullcontext(LocalDataExecutor())
    return startup.start_executor(config, plan.size, plan.get_paths(), output_uris=[])


def _format_timestamp(nanoseconds: int) -> str:
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=nanoseconds // 1000)).isoformat()


def _describe_item_file(plan: sources.ReadPlan, item_metadata: pa.Table, event_item_ids: pa.Array) -> dict[str, Any]:
    missing_item_ids = sources.find_missing_items(plan, item_metadata[c.ITEM].combine_chunks(), event_item_ids)
    filled = {name: pc.count(item_metadata[name]).as_py() for name in item_metadata.column_names[1:]}
    categories = item_metadata[c.CATEGORIES] if c.CATEGORIES in filled else pa.array([], c.TYPES[c.CATEGORIES])
    if len(categories):
        filled[c.CATEGORIES] = pc.sum(pc.greater(pc.list_value_length(categories), 0)).as_py()
    return {
        "columns": plan.get_column_mapping(),
        "ignored_columns": plan.get_ignored_columns(),
        "items": len(item_metadata),
        "matched": len(event_item_ids) - len(missing_item_ids),
        "filled": filled,
        "categories": pc.count_distinct(pc.list_flatten(categories)).as_py(),
        "unavailable": item_metadata[c.AVAILABLE].combine_chunks().false_count if c.AVAILABLE in filled else 0,
    }


def _format_next_item_verdict(log: dict[str, Any], item_file: dict[str, Any] | None) -> dict[str, Any]:
    notes = [note[0].lower() + note[1:] for note in log["notes"]]
    if log["suits"] and not (item_file and {c.CATEGORIES, c.BRAND} & item_file["filled"].keys()):
        notes.append("an item file with categories would fill the personal view")
    return {"suits": log["suits"], "notes": notes}


def _check_rating_suitability(data_profile: DatasetProfile) -> dict[str, Any]:
    if not data_profile.ratings:
        return {"suits": False, "notes": ["no event has a rating"]}
    if data_profile.ratings[0] == data_profile.ratings[2]:
        return {"suits": False, "notes": ["every rating is the same"]}
    notes = [f"ratings: {data_profile.counts[c.RATING]:,}"]
    if not data_profile.counts[c.TEXT]:
        notes.append("without reviews, it uses the ratings alone")
    if not data_profile.summary.time_quantiles:
        notes.append("without times, it cannot correct for an item's age")
    return {"suits": True, "notes": notes}

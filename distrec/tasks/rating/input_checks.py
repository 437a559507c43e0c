"""Validation of ratings and propensities over the whole input. An error names the first invalid row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from distrec.config.run import Config
from distrec.core import telemetry
from distrec.core.errors import InputError
from distrec.data import sources
from distrec.data.executor import DataExecutor
from distrec.data.interactions import ShardedInteractions
from distrec.data.schema.columns import FILE, PROPENSITY, RATING, ROW
from distrec.tasks.rating import scale

RowLocation = tuple[int, int]


@dataclass(frozen=True)
class RatingScan:
    """The representative ratings and the first invalid propensity of a table, each with its file and row."""

    values: dict[float, RowLocation]
    has_propensities: bool
    invalid_propensity: tuple[RowLocation, float] | None

    @classmethod
    def from_table(cls, table: pa.Table, declared_scale: tuple[float, float] | None) -> RatingScan:
        files, rows, ratings = (table[name].to_numpy() for name in (FILE, ROW, RATING))

        def find_first(mask: np.ndarray, values: np.ndarray) -> tuple[RowLocation, float]:
            found = np.flatnonzero(mask)
            found = found[files[found] == files[found].min()]
            index = found[rows[found].argmin()]
            return (int(files[index]), int(rows[index])), float(values[index])

        values = {
            value: location
            for location, value in (
                find_first(ratings == each, ratings) for each in scale.get_representative_values(ratings)
            )
        }
        if PROPENSITY not in table.column_names:
            return cls(values, False, None)
        supplied = table[PROPENSITY].to_numpy()
        required = ~np.isnan(scale.mask_placeholders(ratings, declared_scale)) | ~np.isnan(supplied)
        invalid = required & ~((supplied >= np.finfo(np.float32).tiny) & (supplied <= 1))
        return cls(values, not np.isnan(supplied).all(), find_first(invalid, supplied) if invalid.any() else None)


def check_scans(
    plan: sources.ReadPlan,
    scans: Sequence[RatingScan],
    declared_scale: tuple[float, float] | None,
    check_propensities: bool,
) -> None:
    values = sorted(((location, value) for scan in scans for value, location in scan.values.items()), reverse=True)
    if not values:
        raise InputError(f"{plan.name}: no row has a rating")
    scale.check_values({value: plan.format_location(*location) for location, value in values}, declared_scale)
    invalid = [scan.invalid_propensity for scan in scans if scan.invalid_propensity]
    if check_propensities and invalid and any(scan.has_propensities for scan in scans):
        location, value = min(invalid)
        problem = "is missing" if np.isnan(value) else f"{value:g} is not above 0 and at most 1"
        raise InputError(
            f"{plan.format_location(*location)}: the propensity {problem}. "
            "To estimate them all, --set columns.propensity=none"
        )


def check_events(executor: DataExecutor, plan: sources.ReadPlan, events: ShardedInteractions, config: Config) -> None:
    names = [FILE, ROW, *(name for name in (RATING, PROPENSITY) if name in plan.columns)]
    scans = executor.map_tasks(partial(_scan_shard, events, names, config.rating.scale), events.summary.shards)
    used = config.propensity.kind != "none" and not config.propensity.sample
    check_scans(plan, scans, config.rating.scale, used)
    if len({value for scan in scans for value in scan.values}) == 1:
        telemetry.log_message(
            "Warning: every rating is the same, so all items get the same score. "
            "To recommend from purchases or clicks, train mabsrec"
        )


def read_sample(uri: str, config: Config) -> np.ndarray:
    """The ratings in `propensity.sample`, a small sample of randomly exposed items."""
    plan = sources.build_read_plan(uri, config, (RATING,))
    table = sources.read_all(plan)
    check_scans(
        plan, [RatingScan.from_table(table, config.rating.scale)], config.rating.scale, check_propensities=False
    )
    ratings = scale.mask_placeholders(table[RATING].to_numpy(), config.rating.scale)
    return ratings[~np.isnan(ratings)]


def check_sample(name: str | None, ratings: np.ndarray, event_scale: scale.RatingScale) -> None:
    for value in ratings[scale.is_out_of_range(ratings, (event_scale.low, event_scale.high))][:1]:
        raise InputError(
            f"{name}: the rating {value:g} is outside the events' {event_scale.low:g} to {event_scale.high:g}; "
            "if both are on one scale, give it with --set rating.scale=LOW,HIGH"
        )


def _scan_shard(
    events: ShardedInteractions, names: list[str], declared_scale: tuple[float, float] | None, shard: int
) -> RatingScan:
    return RatingScan.from_table(events.read_shard(shard, names), declared_scale)

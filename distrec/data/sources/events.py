"""Read plans for event logs and user lists."""

import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.reading import ReaderConfig
from distrec.config.run import Config
from distrec.data.schema.columns import SKIPPED, USER
from distrec.data.sources import periods
from distrec.data.sources.listing import FileListing
from distrec.data.sources.planning import InputSource, ReadPlan, build_read_plan, resolve_source
from distrec.data.sources.skipped_rows import raise_skipped
from distrec.data.sources.split_reader import ROUNDED_ID, read_all


def plan_events(source: InputSource, config: Config, required: tuple[str, ...], optional: tuple[str, ...]) -> ReadPlan:
    """Call `build_read_plan` for the time range in `config.data`."""
    source = resolve_source(source)
    listing = source if isinstance(source, FileListing) else None
    chosen = periods.prune_partitions(listing, config.data) if listing else source
    return periods.apply_time_range(build_read_plan(chosen, config, required, optional), config.data, listing)


def read_users(source: InputSource, reading: ReaderConfig) -> pa.Array:
    """The distinct ids in an input's user column."""
    table = read_all(plan := build_read_plan(source, reading, (USER,)))
    if rounded_count := len(table.filter(pc.equal(table[SKIPPED], ROUNDED_ID))):
        raise_skipped(plan, "its ids cannot all be read", {ROUNDED_ID: rounded_count}, len(table))
    return pc.unique(table[USER].filter(table[SKIPPED].is_null()))

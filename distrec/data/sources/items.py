"""The item file."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.config.reading import ReaderConfig
from distrec.core.errors import InputError
from distrec.data.schema import categories, values
from distrec.data.schema import columns as c
from distrec.data.schema.column_resolver import format_setting
from distrec.data.sources import variants
from distrec.data.sources.planning import InputSource, ReadPlan, build_read_plan, list_splits
from distrec.data.sources.skipped_rows import ITEM_LIKE, MAX_TRIED_COLUMNS, check_skipped
from distrec.data.sources.split_reader import convert_chunk, read_all

ITEM_ATTRIBUTES = (c.CATEGORIES, c.BRAND, c.TITLE, c.AVAILABLE, c.RELEASED)
MIN_MATCH_FRACTION = 0.1
MAX_SAMPLED_COLUMNS = 200


def _has_values(column: pa.ChunkedArray) -> bool:
    return pc.count(pc.list_flatten(column) if values.is_list(column.type) else column).as_py() > 0


def _merge_duplicate_items(items: pa.Table) -> pa.Table:
    """One row for each id: all of its categories, available if any row says so, else the first value given."""
    aggregations = {
        name: {c.CATEGORIES: "list", c.AVAILABLE: "any"}.get(name, "first") for name in items.column_names[1:]
    }
    if c.CATEGORIES in aggregations:  # Arrow cannot aggregate a list column, so the lists are joined to text.
        joined = pc.binary_join(items[c.CATEGORIES], categories.LIST_SEPARATOR)
        items = items.set_column(items.column_names.index(c.CATEGORIES), c.CATEGORIES, joined)
    items = items.append_column(c.ROW, pa.array(np.arange(len(items))))
    groups = items.group_by(c.ITEM, use_threads=False).aggregate([*aggregations.items(), (c.ROW, "min")])
    groups = groups.sort_by(f"{c.ROW}_min")
    columns = {c.ITEM: groups[c.ITEM]} | {name: groups[f"{name}_{function}"] for name, function in aggregations.items()}
    if c.CATEGORIES in aggregations:
        columns[c.CATEGORIES] = categories.parse_categories(columns[c.CATEGORIES].combine_chunks())
    return pa.table(columns)


def _normalize_spelling(names: pa.Array) -> pa.Array:
    """Replace each brand or category with its first spelling, so that `ACME` and `Acme` are equal."""
    if values.is_list(names.type):
        normalized = _normalize_spelling(names.values)
        if normalized.equals(names.values):
            return names
        return categories.parse_categories(pa.ListArray.from_arrays(names.offsets, normalized))
    labels = values.parse_labels(names)
    return names.take(pc.index_in(labels, labels, skip_nulls=True))


def plan_items(source: InputSource, reading: ReaderConfig) -> ReadPlan:
    read = reading.read
    own = read.model_copy(
        update={"encoding": read.items_encoding, "header": read.items_header, "sheet": read.items_sheet}
    )
    return build_read_plan(source, ReaderConfig(columns=reading.columns, read=own), (c.ITEM,), ITEM_ATTRIBUTES)


def read_items(source: InputSource, reading: ReaderConfig) -> pa.Table:
    return read_planned_items(plan_items(source, reading))


def read_planned_items(items: ReadPlan) -> pa.Table:
    """One row for each item, in the order of the input, with those of the attributes that any item has."""
    table = read_all(items)
    check_skipped(items, Counter(table[c.SKIPPED].drop_null().to_pylist()), len(table))
    table = variants.merge_variant_columns(table.select(list(items.columns)))
    table = table.filter(table[c.ITEM].is_valid())
    table = table.select([name for name in table.column_names if _has_values(table[name])])
    for name in {c.CATEGORIES, c.BRAND}.intersection(table.column_names):
        table = table.set_column(
            table.column_names.index(name), name, _normalize_spelling(table[name].combine_chunks())
        )
    return table if pc.count_distinct(table[c.ITEM]).as_py() == len(table) else _merge_duplicate_items(table)


def _plan_id_column(plan: ReadPlan, name: str) -> ReadPlan:
    """Return a plan that reads only the input column `name`, as the item id, from the files that have it."""
    files = tuple(
        replace(file, columns={c.ITEM: (name,)}, float_ids=None)
        for file in plan.files
        if name in file.source.get_schema()
    )
    return replace(plan, files=files, splits=list_splits(files), columns={c.ITEM: name})


def _count_matches(id_plan: ReadPlan, event_item_ids: pa.Array, sample: bool) -> int:
    """Count the `event_item_ids` in `id_plan`, or with `sample` in its first chunk. Invalid ids give 0."""
    with suppress(InputError):
        if sample:
            file = id_plan.files[0]
            chunk_loader = next(file.source.read_split(file.names, sample=True), None)
            table = convert_chunk(id_plan, file, file.load_chunk(chunk_loader), 0) if chunk_loader else None
        else:
            table = read_all(id_plan)
        return pc.is_in(event_item_ids, table[c.ITEM].combine_chunks()).true_count if table else 0
    return 0


def _suggest_id_column(plan: ReadPlan, event_item_ids: pa.Array) -> str:
    """Name the column that has the most `event_item_ids`. Only those that rank first on a sample are read in full."""
    schema = dict.fromkeys(name for file in plan.files for name in file.source.get_schema())
    names = [name for name in schema if name and name != plan.columns[c.ITEM]]
    names.sort(key=lambda name: not (ITEM_LIKE.search(name) or name.casefold() == "id"))
    id_plans = {name: _plan_id_column(plan, name) for name in names[:MAX_SAMPLED_COLUMNS]}
    ranked = sorted(id_plans, key=lambda name: -_count_matches(id_plans[name], event_item_ids, sample=True))
    counts = Counter(
        {name: _count_matches(id_plans[name], event_item_ids, sample=False) for name in ranked[:MAX_TRIED_COLUMNS]}
    )
    for name, count in counts.most_common(1):
        if count >= MIN_MATCH_FRACTION * len(event_item_ids):
            return f"Its column {name!r} has {count:,} of them: to use it, {format_setting('catalogue_id', name)}"
    return f"If another of its columns holds the events' ids, name it with {format_setting('catalogue_id', 'NAME')}"


def find_missing_items(plan: ReadPlan, item_ids: pa.Array, event_item_ids: pa.Array) -> pa.Array:
    """Return the event items missing from `item_ids`, the ids of `plan`.

    Raises:
        InputError: If fewer than `MIN_MATCH_FRACTION` of `event_item_ids` match.
    """
    missing = event_item_ids.filter(pc.invert(pc.is_in(event_item_ids, item_ids)))
    if (matched := len(event_item_ids) - len(missing)) < MIN_MATCH_FRACTION * len(event_item_ids):
        in_events = missing[0].as_py()
        others = item_ids.filter(pc.invert(pc.is_in(item_ids, event_item_ids)))
        in_items = (others if len(others) else item_ids)[:1].to_pylist()
        raise InputError(
            f"{plan.name} has only {matched:,} of the {len(event_item_ids):,} items in the events. Its ids are like "
            f"{''.join(in_items)!r}, and theirs like {in_events!r}. {_suggest_id_column(plan, event_item_ids)}"
        )
    return missing

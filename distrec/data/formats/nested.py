"""Nested values: fields with dotted names, and lists of items that become one row each."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.arrays import lengths_to_offsets
from distrec.data.schema.values import InvalidValueError, is_list, raise_if_any

# The struct keys from a top-level column down to a field. Lists on the way have no key.
FieldPath = tuple[str, ...]
MAX_EXPLODED_BYTES = 2**29


def list_fields(fields: Iterable[pa.Field], prefix: FieldPath = ()) -> Iterator[FieldPath]:
    """Yield the path of each leaf of a schema or struct type."""
    for field in fields:
        data_type = field.type
        while is_list(data_type):
            data_type = data_type.value_type
        if pa.types.is_struct(data_type):
            yield from list_fields(data_type, (*prefix, field.name))
        else:
            yield (*prefix, field.name)


def get_field(values: pa.Array, path: FieldPath) -> pa.Array:
    """Return the field at `path` below `values`, inside any lists on the way. A field that is absent is null."""
    if pa.types.is_dictionary(values.type):
        # Polars stores categories as string views, which Arrow cannot take from.
        distinct = values.dictionary
        return (distinct.cast(pa.string()) if distinct.type == pa.string_view() else distinct).take(values.indices)
    if is_list(values.type):
        return pa.ListArray.from_arrays(lengths_to_offsets(_get_lengths(values)), get_field(values.flatten(), path))
    if not path:
        return values.cast(pa.string()) if values.type == pa.string_view() else values
    if not pa.types.is_struct(values.type) or (index := values.type.get_field_index(path[0])) < 0:
        return pa.nulls(len(values), pa.string())
    return get_field(pc.struct_field(values, [index]), path[1:])


def _get_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def explode_lists(
    columns: dict[str, pa.Array], item_names: Sequence[str], independent_names: Collection[str]
) -> tuple[np.ndarray, dict[str, pa.Array]]:
    """Give each element of the lists in the columns `item_names` a row. An empty list keeps one row, with a null.

    Lists of the same lengths are unpacked in step with the items, unless they are among `independent_names`.
    Returns the source index of each new row, and the new columns.
    """
    source_indices = np.arange(len(columns[item_names[0]]))
    while lists := [columns[name] for name in item_names if is_list(columns[name].type)]:
        lengths = _get_lengths(lists[0])
        repeats = np.maximum(lengths, 1)
        parents, is_empty = np.repeat(np.arange(len(lengths)), repeats), np.repeat(lengths == 0, repeats)
        elements = pa.array(np.cumsum(~is_empty) - 1, mask=is_empty)
        exploded = {}
        for name, values in columns.items():
            if is_list(values.type) and name not in independent_names and (_get_lengths(values) == lengths).all():
                exploded[name] = values.flatten().take(elements)
                continue
            if values.type in (pa.string(), pa.large_string()):
                sizes = pc.binary_length(values).fill_null(0).to_numpy() * repeats.astype(np.int64)
                if sizes.sum() > MAX_EXPLODED_BYTES:
                    problem = f"repeating {name} for each item exceeds the limit of {MAX_EXPLODED_BYTES >> 20} MiB"
                    raise InvalidValueError(source_indices[sizes.argmax()], problem)
            exploded[name] = values.take(parents)
        columns, source_indices = exploded, source_indices[parents]
    return source_indices, columns


def unwrap_lists(values: pa.Array) -> pa.Array:
    """Replace each list with its only element, or with null if it is empty."""
    while is_list(values.type):
        lengths = _get_lengths(values)
        raise_if_any(pa.array(lengths > 1), "has several values for one item")
        values = values.flatten().take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))
    return values

"""A CSR structure whose rows are written by reduce tasks. The driver receives only the row lengths."""

from collections.abc import Sequence

import numpy as np

from distrec.core import arrays, storage

_OFFSETS_FILE = "offsets.safetensors"
# The indices and lengths of the rows that one task wrote.
WrittenRows = tuple[np.ndarray, np.ndarray]


def write_bucket(directory: str, bucket: int, rows: np.ndarray, columns: arrays.NamedArrays) -> WrittenRows:
    """Write one task's entries. `rows` holds the row index of each entry, in ascending order."""
    bounds = np.flatnonzero(np.diff(rows, prepend=-1, append=-1))
    arrays.write_arrays(storage.join(directory, f"{bucket:05}.safetensors"), columns | {"rows": rows[bounds[:-1]]})
    return rows[bounds[:-1]], np.diff(bounds)


def write_offsets(directory: str, row_count: int, written: Sequence[WrittenRows]) -> None:
    lengths = np.zeros(row_count, np.int64)
    for rows, counts in written:
        lengths[rows] = counts
    arrays.write_arrays(storage.join(directory, _OFFSETS_FILE), {"offsets": arrays.lengths_to_offsets(lengths)})


def read_rows(directory: str, dtypes: dict[str, type]) -> tuple[np.ndarray, arrays.NamedArrays]:
    """Return the row offsets, and the columns named in `dtypes` with all buckets merged in row order."""
    offsets = arrays.read_arrays(storage.join(directory, _OFFSETS_FILE))["offsets"]
    columns: arrays.NamedArrays = {name: np.empty(offsets[-1], type) for name, type in dtypes.items()}
    for file in filter(lambda name: name[0].isdigit(), storage.list_names(directory)):
        bucket = arrays.read_arrays(storage.join(directory, file))
        indices = arrays.expand_ranges(offsets[bucket["rows"]], offsets[bucket["rows"] + 1])[0]
        for name, column in columns.items():
            column[indices] = bucket[name]
    return offsets, columns

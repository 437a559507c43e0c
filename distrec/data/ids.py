"""Raw ids: the hashes that determine ordering and sharding, and serialization to arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.arrays import NamedArrays, expand_ranges
from distrec.core.jit import jit
from distrec.data.schema.values import WHOLE_FLOAT

type IdArray = pa.Array | pa.ChunkedArray


def to_arrays(ids: IdArray) -> NamedArrays:
    """UTF-8 bytes and the offsets between ids."""
    ids = ids.cast(pa.large_string())
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.combine_chunks()
    if not len(ids):
        return {"bytes": np.zeros(0, np.uint8), "offsets": np.zeros(1, np.int64)}
    _, offsets_buffer, bytes_buffer = ids.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    text = np.frombuffer(bytes_buffer, np.uint8)[offsets[0] : offsets[-1]]
    return {"bytes": text.copy(), "offsets": offsets - offsets[0]}


def from_arrays(arrays: NamedArrays) -> pa.Array:
    offsets = arrays["offsets"]
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(arrays["bytes"]))


def hash_ids(ids: IdArray) -> np.ndarray:
    """A non-negative int64 per id, the same on every machine. Saved models depend on it."""
    arrays = to_arrays(ids)
    return splitmix64(_hash_fnv1a(arrays["bytes"], arrays["offsets"]))


def splitmix64(values: np.ndarray) -> np.ndarray:
    """Hash integers to non-negative int64 values with the SplitMix64 finalizer."""
    bits = values.astype(np.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 1).astype(np.int64)


def argsort_by_hash(distinct: pa.Array) -> np.ndarray:
    """Return the permutation that sorts ids by hash, so that item order carries no information from the ids."""
    keys = pa.table({"hash": hash_ids(distinct), "id": distinct})
    return pc.sort_indices(keys, [("hash", "ascending"), ("id", "ascending")]).to_numpy().astype(np.int64)


def find_float_formatted(ids: pa.Array, mask: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """The positions in `mask` of ids like "7.0", and those ids as the reader stores a column of floats: "7"."""
    positions = np.flatnonzero(mask)
    if len(positions):
        is_float = pc.match_substring_regex(ids.take(positions), WHOLE_FLOAT).fill_null(False)
        positions = positions[is_float.to_numpy(zero_copy_only=False)]
    if not len(positions):
        return positions, ids[:0]
    return positions, pc.replace_substring_regex(ids.take(positions), WHOLE_FLOAT, r"\1")


def lookup_indices(ids: IdArray, known_ids: pa.Array) -> np.ndarray:
    """Return each id's index in `known_ids`, or -1."""
    found = pc.index_in(ids.cast(known_ids.type), value_set=known_ids).fill_null(-1)
    return np.array(found, dtype=np.int32)


def lookup_indices_by_hash(
    ids: pa.Array, id_hashes: np.ndarray, known_ids: pa.Array, sorted_hashes: np.ndarray
) -> np.ndarray:
    """`lookup_indices` by binary search, for `known_ids` in hash order with the hashes `sorted_hashes`."""
    rows = expand_ranges(*(np.searchsorted(sorted_hashes, id_hashes, side) for side in ("left", "right")))[0]
    return np.append(rows, -1)[lookup_indices(ids, known_ids.take(rows))]


@jit
def _hash_fnv1a(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    result = np.empty(len(offsets) - 1, np.uint64)
    for index in range(len(result)):
        value = np.uint64(0xCBF29CE484222325)
        for position in range(offsets[index], offsets[index + 1]):
            value = (value ^ np.uint64(text[position])) * np.uint64(0x100000001B3)
        result[index] = value
    return result

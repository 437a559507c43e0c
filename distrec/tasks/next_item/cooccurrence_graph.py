"""One item co-occurrence graph per view, computed by a map over shards and a reduce by node."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import pyarrow as pa
from scipy import sparse

from distrec.config.next_item import GraphConfig
from distrec.core.arrays import NamedArrays, expand_ranges, lengths_to_offsets
from distrec.core.jit import jit
from distrec.data import ids
from distrec.data.executor import DataExecutor
from distrec.data.schema.columns import DAY
from distrec.tasks.next_item import sharded_csr
from distrec.tasks.next_item.bias_partition import VIEW_COUNT, BiasPartitioner, ViewSegments
from distrec.tasks.next_item.cooccurrences import DISTANCE_WEIGHTS, WEIGHT_SCALE, collect_neighbors, index_occurrences
from distrec.tasks.next_item.dataset import SequenceDataset

EVENTS_PER_BLOCK = 100_000
COOCCURRENCES_PER_BUCKET = 4_000_000
# All co-occurrences of a node go to one reduce task, so an item with more events is subsampled by user.
MAX_EVENTS_PER_ITEM = 250_000
MIN_EDGES_PER_NODE, MIN_WINDOW_SIZE = 8, 3
# The stored keys of the edge arrays, in the order of the fields of `CooccurrenceGraph`.
_COLUMNS: dict[str, type] = {"neighbours": np.int32}
_COLUMNS |= dict.fromkeys(("forward", "backward", "next", "users", "same_day"), np.float32)


@dataclass(frozen=True)
class CooccurrenceGraph:
    """Node `view * item_count + item` has the edges `offsets[node]` to `offsets[node + 1]`, by descending weight.

    Each user contributes to an edge at most once.
    """

    offsets: np.ndarray
    neighbors: np.ndarray
    # Sums over users of `distance ** -0.7`, for the neighbor after the item and before it.
    forward: np.ndarray
    backward: np.ndarray
    # Users with the neighbor directly after the item, and users with it within `graph.reach` events on either side.
    adjacent_counts: np.ndarray
    user_counts: np.ndarray
    # The users of `user_counts` whose two events are less than a day apart.
    same_day_counts: np.ndarray

    @classmethod
    def from_arrays(cls, stored: NamedArrays) -> CooccurrenceGraph:
        return cls(stored["offsets"], *(stored[key] for key in _COLUMNS))

    def to_arrays(self) -> NamedArrays:
        return dict(zip(("offsets", *_COLUMNS), (getattr(self, field.name) for field in fields(self)), strict=True))

    @property
    def item_count(self) -> int:
        return (len(self.offsets) - 1) // VIEW_COUNT

    def to_csr(self, values: np.ndarray, max_edges_per_item: int | None = None) -> sparse.csr_array:
        """A copy of the undivided view with `values` per edge, and at most `max_edges_per_item` edges per row."""
        starts, ends = self.offsets[: self.item_count], self.offsets[1 : self.item_count + 1]
        if max_edges_per_item is not None:
            ends = np.minimum(ends, starts + max_edges_per_item)
        edges = expand_ranges(starts, ends)[0]
        offsets = lengths_to_offsets(ends - starts).astype(np.int32)
        return sparse.csr_array((values[edges], self.neighbors[edges], offsets), (self.item_count, self.item_count))


def limit_graph_config(graph_config: GraphConfig, item_count: int) -> GraphConfig:
    """Lower `graph.kept` and `graph.reach` so that a graph of `item_count` items stays within `graph.edges`."""
    kept = max(MIN_EDGES_PER_NODE, graph_config.edges // (VIEW_COUNT * item_count))
    if kept >= graph_config.kept:
        return graph_config
    return graph_config.model_copy(
        update={"kept": kept, "reach": min(graph_config.reach, max(MIN_WINDOW_SIZE, kept // 4))}
    )


def build_graph(
    executor: DataExecutor,
    dataset: SequenceDataset,
    include_held_out: bool,
    partitioner: BiasPartitioner,
    bias_views: bool,
    graph_config: GraphConfig,
    directory: str,
) -> None:
    strides = (1 + partitioner.popularity // MAX_EVENTS_PER_ITEM).astype(np.int32)
    map_shard = partial(
        _map_cooccurrences, dataset, include_held_out, partitioner, bias_views, graph_config.reach, strides
    )
    blocks = executor.flat_map(map_shard, dataset.shard_ids)
    bucket_count = blocks.count_rows() // COOCCURRENCES_PER_BUCKET + 1
    written = blocks.group_by_key(
        _get_node_keys, bucket_count, partial(_reduce_edges, strides, graph_config.kept, directory)
    )
    sharded_csr.write_offsets(directory, VIEW_COUNT * len(strides), written)


def read_graph(directory: str) -> CooccurrenceGraph:
    offsets, columns = sharded_csr.read_rows(directory, _COLUMNS)
    return CooccurrenceGraph.from_arrays(columns | {"offsets": offsets})


def _map_cooccurrences(
    dataset: SequenceDataset,
    include_held_out: bool,
    partitioner: BiasPartitioner,
    bias_views: bool,
    window_size: int,
    strides: np.ndarray,
    shard_id: int,
) -> Iterator[pa.Table]:
    """Yield the shard's co-occurrences, sampling one in `strides[item]` users for each item."""
    shard = dataset.read_shard(shard_id)
    training_windows = shard.get_training_windows(include_held_out)
    sampling_hashes = ids.splitmix64(ids.splitmix64(shard.user_hashes))
    block_boundaries = np.flatnonzero(np.diff(training_windows.starts // EVENTS_PER_BLOCK)) + 1
    for users in np.split(np.arange(len(training_windows)), block_boundaries):
        windows = training_windows[users]
        segments = ViewSegments.from_windows(windows, True, partitioner.assign_views(windows) if bias_views else None)
        lengths = np.diff(segments.offsets)
        max_cooccurrences = int((lengths * np.minimum(lengths - 1, 2 * window_size)).sum())
        items = windows.item_ids[segments.token_indices]
        times = windows.sequences.timestamps[windows.event_indices[segments.token_indices]]
        token_mask = sampling_hashes[users][windows.window_indices[segments.token_indices]] % strides[items] == 0
        columns = _extract_cooccurrences(
            items, times, token_mask, segments.offsets, len(strides), window_size, max_cooccurrences
        )
        yield pa.table(dict(zip(("node", "neighbor", "after", "before", "same_day"), columns, strict=True)))


def _get_node_keys(table: pa.Table) -> np.ndarray:
    return table["node"].to_numpy()


def _reduce_edges(
    strides: np.ndarray, max_edges_per_node: int, directory: str, bucket: int, cooccurrences: pa.Table
) -> sharded_csr.WrittenRows:
    item_count = len(strides)
    pairs = cooccurrences["node"].to_numpy().astype(np.int64) * item_count + cooccurrences["neighbor"].to_numpy()
    order = np.argsort(pairs)
    pairs = pairs[order]
    after, before, is_same_day = (cooccurrences[name].to_numpy()[order] for name in ("after", "before", "same_day"))
    bounds = np.flatnonzero(np.diff(pairs, prepend=-1, append=-1))
    summands = (DISTANCE_WEIGHTS[after], DISTANCE_WEIGHTS[before], after == 1, is_same_day)
    forward, backward, adjacent_counts, same_day = (np.diff(lengths_to_offsets(each)[bounds]) for each in summands)
    nodes, neighbors = np.divmod(pairs[bounds[:-1]], item_count)

    weight = forward + backward
    order = np.argsort(nodes * (weight.max() + 1) - weight, kind="stable")
    node_bounds = np.flatnonzero(np.diff(nodes, prepend=-1, append=-1))
    order = order[
        expand_ranges(node_bounds[:-1], np.minimum(node_bounds[1:], node_bounds[:-1] + max_edges_per_node))[0]
    ]
    values = (
        forward[order] / WEIGHT_SCALE,
        backward[order] / WEIGHT_SCALE,
        adjacent_counts[order],
        np.diff(bounds)[order],
        same_day[order],
    )
    scales = strides[nodes[order] % item_count]
    columns = zip(_COLUMNS.items(), (neighbors[order], *(value * scales for value in values)), strict=True)
    return sharded_csr.write_bucket(
        directory, bucket, nodes[order], {name: column.astype(type) for (name, type), column in columns}
    )


@jit
def _extract_cooccurrences(
    items: np.ndarray,
    times: np.ndarray,
    token_mask: np.ndarray,
    offsets: np.ndarray,
    item_count: int,
    window_size: int,
    max_cooccurrences: int,
) -> tuple[np.ndarray, ...]:
    nodes, neighbors = np.empty(max_cooccurrences, np.int32), np.empty(max_cooccurrences, np.int32)
    after, before = np.empty(max_cooccurrences, np.uint8), np.empty(max_cooccurrences, np.uint8)
    same_day, same_day_marks = np.empty(max_cooccurrences, np.uint8), np.zeros(item_count, np.int64)
    first, next_occurrences = index_occurrences(items, offsets, item_count)
    distances, neighbor_buffer = np.zeros((item_count, 2), np.uint8), np.empty(item_count, np.int32)
    count = 0
    for segment in range(len(offsets) - 1):
        low, high = offsets[segment], offsets[segment + 1]
        for token in range(low, high):
            if first[token] != token or not token_mask[token]:
                continue
            occurrence = token
            while occurrence >= 0:
                for position in range(max(low, occurrence - window_size), min(high, occurrence + window_size + 1)):
                    if abs(times[position] - times[occurrence]) < DAY:
                        same_day_marks[items[position]] = token + 1
                occurrence = next_occurrences[occurrence]
            for index in range(
                collect_neighbors(items, next_occurrences, token, low, high, window_size, distances, neighbor_buffer)
            ):
                other = neighbor_buffer[index]
                nodes[count], neighbors[count] = segment % VIEW_COUNT * item_count + items[token], other
                after[count], before[count] = distances[other, 0], distances[other, 1]
                same_day[count] = same_day_marks[other] == token + 1
                distances[other, 0] = distances[other, 1] = 0
                count += 1
    return nodes[:count], neighbors[:count], after[:count], before[:count], same_day[:count]

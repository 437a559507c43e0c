"""The default use of the graph: each token gets the items that other users took near its item, in its view.

A training sequence is itself in the graph, labels included, while a new target is not. The network would learn to
read the label off the edges, so a sequence's own co-occurrences are subtracted from what it reads.
"""

import numpy as np
import torch

from distrec.config.next_item import GraphConfig
from distrec.core.arrays import ScratchArrays
from distrec.core.jit import jit, prefetch_element
from distrec.nn.sparse import CsrMatrix
from distrec.tasks.next_item.cooccurrence_graph import CooccurrenceGraph
from distrec.tasks.next_item.cooccurrences import DISTANCE_WEIGHTS, WEIGHT_SCALE, collect_neighbors

_WEIGHTS_BY_DISTANCE = (DISTANCE_WEIGHTS / WEIGHT_SCALE).astype(np.float32)
# The graph is far larger than the cache, so the edges of a token are requested this many tokens ahead.
PREFETCH_DISTANCE = 4


class NeighborReader:
    def __init__(self, graph: CooccurrenceGraph, config: GraphConfig, views: range) -> None:
        self.graph, self.config, self.views = graph, config, views
        self._distances = ScratchArrays((graph.item_count, 2), np.uint8)

    def read_neighbors(
        self, token_item_ids: np.ndarray, offsets: np.ndarray, slots: np.ndarray, shape: tuple[int, int]
    ) -> CsrMatrix:
        """Return weights over the items: for each slot, a row for what follows its item and one for what precedes it.

        The tokens are those of `token_packing`, and `shape` is that of its rows. A row of weights sums to less than 1,
        and to much less where its edges are few.
        """
        graph = self.graph
        bounds, neighbors, weights = _read_neighbors(
            token_item_ids,
            offsets,
            slots,
            shape[0] * shape[1],
            self.views.start,
            len(self.views),
            graph.offsets,
            graph.neighbors,
            graph.forward,
            graph.backward,
            self.config.reach,
            min(self.config.neighbours, self.config.kept - 1),
            self._distances.array,
        )
        starts, ends = bounds.reshape(2, *shape, 2)
        return CsrMatrix(*map(torch.from_numpy, (starts, ends, neighbors, weights)))


@jit
def _read_neighbors(
    items: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    slot_count: int,
    first_view: int,
    view_count: int,
    edge_offsets: np.ndarray,
    edge_items: np.ndarray,
    edge_forward: np.ndarray,
    edge_backward: np.ndarray,
    window_size: int,
    max_edges: int,
    distances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    edge_ranges, is_truncated = np.empty((len(items), 2), np.int64), np.empty(len(items), np.bool_)
    for segment in range(len(offsets) - 1):
        for token in range(offsets[segment], offsets[segment + 1]):
            node = (first_view + segment % view_count) * len(distances) + items[token]
            edge_ranges[token, 0], edge_ranges[token, 1] = edge_offsets[node], edge_offsets[node + 1]
    capacity = 1
    for token in range(len(items)):
        start, end = edge_ranges[token, 0], edge_ranges[token, 1]
        is_truncated[token], edge_ranges[token, 1] = end - start > max_edges, min(end, start + max_edges)
        capacity += 2 * (edge_ranges[token, 1] - start)

    bounds = np.zeros((2, 2 * slot_count), np.int64)
    neighbors, weights = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    directions, marked = np.empty((2, max_edges), np.float32), np.empty(len(items), np.int32)
    first_occurrences, next_occurrences = np.empty(len(items), np.int64), np.empty(len(items), np.int64)
    count = np.uint64(0)
    for segment in range(len(offsets) - 1):
        low, high = offsets[segment], offsets[segment + 1]
        for token in range(low, high):
            first_occurrences[token], next_occurrences[token] = token, -1
            for earlier in range(token - 1, low - 1, -1):
                if items[earlier] == items[token]:
                    first_occurrences[token], next_occurrences[earlier] = first_occurrences[earlier], token
                    break
        for token in range(low, high):
            upcoming = min(token + PREFETCH_DISTANCE, len(items) - 1)
            for edge in range(edge_ranges[upcoming, 0], edge_ranges[upcoming, 1] + 16, 16):
                prefetch_element(edge_items, edge)
                prefetch_element(edge_forward, edge)
                prefetch_element(edge_backward, edge)
            start, end = edge_ranges[token, 0], edge_ranges[token, 1]
            if slots[token] < 0 or start == end:
                continue
            first = first_occurrences[token]
            marked_count = collect_neighbors(items, next_occurrences, first, low, high, window_size, distances, marked)
            # An edge that is among the heaviest only through this sequence's own co-occurrences would reveal them.
            threshold = edge_forward[end] + edge_backward[end] if is_truncated[token] else np.float32(0)
            # Unsigned indices spare the check for negative ones.
            base, edge_count = np.uint64(start), np.uint64(end - start)
            after_total = before_total = np.float32(1)
            for edge in range(edge_count):
                other = np.uint32(edge_items[base + edge])
                after = max(edge_forward[base + edge] - _WEIGHTS_BY_DISTANCE[distances[other, 0]], np.float32(0))
                before = max(edge_backward[base + edge] - _WEIGHTS_BY_DISTANCE[distances[other, 1]], np.float32(0))
                is_kept = np.float32(after + before > threshold)
                directions[0, edge], directions[1, edge] = after * is_kept, before * is_kept
                after_total, before_total = after_total + after * is_kept, before_total + before * is_kept
            for index in range(marked_count):
                distances[marked[index], 0] = distances[marked[index], 1] = 0

            for direction in range(2):
                scale = np.float32(1) / (before_total if direction else after_total)
                bounds[0, 2 * slots[token] + direction] = count
                for edge in range(edge_count):
                    weight = directions[direction, edge]
                    neighbors[count], weights[count] = edge_items[base + edge], weight * scale
                    count += np.uint64(weight > 0)
                bounds[1, 2 * slots[token] + direction] = count
    return bounds, neighbors[:count], weights[:count]

"""From windows of events to a `SequenceBatch`. This is a step's host work, in kernels that release the GIL."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse

from distrec.core.arrays import ScratchArrays, lengths_to_offsets
from distrec.core.jit import jit, prefetch_element
from distrec.data.sequences import SequenceWindows
from distrec.nn.embedding import EmbeddingLookup
from distrec.nn.negative_sampler import NegativeSampler
from distrec.tasks.next_item import token_packing
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.bias_partition import POPULAR, WHOLE, BiasPartitioner
from distrec.tasks.next_item.labels import Predictions, build_labels
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.neighbors import NeighborReader
from distrec.tasks.next_item.statistics import ItemStatistics
from distrec.tasks.next_item.time_gaps import get_request_buckets

WHOLE_VIEW = range(WHOLE, POPULAR)
# The targets that share one set of sampled candidates. The cost of the loss grows with the square of this.
TARGETS_PER_GROUP = 1024

# From a training batch, its windows and the step's random generator to the batch's `auxiliary` field.
type AuxiliaryCollator = Callable[[SequenceBatch, SequenceWindows, np.random.Generator], object]


class SequenceCollator:
    """Collates batches for one model. Several threads may call it at once.

    Args:
        config: The model's config.
        statistics: The popularity and the graph.
        views: The views that each window is split into.
        reads_neighbors: Whether batches have `neighbors`.
        sparse_features: Those of the item table, if it is row-sparse.
    """

    def __init__(
        self,
        config: ModelConfig,
        statistics: ItemStatistics,
        views: range = WHOLE_VIEW,
        reads_neighbors: bool = False,
        sparse_features: sparse.csr_array | None = None,
    ) -> None:
        self.config, self.views, self.sparse_features = config, views, sparse_features
        self.popularity = statistics.popularity.popularity
        self.partitioner = None
        if POPULAR in views:
            self.partitioner = BiasPartitioner(self.popularity, config.features.get_attribute_matrix(), config.network)
        self.neighbor_reader = NeighborReader(statistics.graph, config.graph, views) if reads_neighbors else None
        if sparse_features is not None:
            self._item_positions = ScratchArrays(sparse_features.shape[0], np.int32)
            self._row_flags = ScratchArrays(sparse_features.shape[1], np.uint8)

    def collate_queries(self, windows: SequenceWindows) -> SequenceBatch:
        """Return a batch with one prediction per window, after its last event. No window may be empty."""
        windows = windows.take_last(self.config.network.window)
        last_events = windows.ends - 1
        buckets = get_request_buckets(
            windows.sequences.real_timestamps[last_events], windows.request_times, windows.is_order_open
        )
        predictions = Predictions(np.arange(len(windows)), last_events, buckets)
        return self._collate_inputs(windows, predictions, np.array([0, len(windows)]), is_training=False)

    def bind_dataset(
        self, windows: SequenceWindows, batch_size: int, collate_auxiliary: AuxiliaryCollator | None = None
    ) -> Callable[[np.ndarray, np.random.Generator], SequenceBatch]:
        """Return the function from indices into the training `windows` to a batch of about `batch_size` targets."""
        sampler = NegativeSampler(self.popularity, self.config.network.samples)
        group_count = max(1, round(batch_size / TARGETS_PER_GROUP)) if sampler.sample_count else 1
        event_views = None
        if self.partitioner and self.config.network.causal:
            event_views = self.partitioner.assign_views(windows.sequences.to_windows())
        return partial(self._collate_examples, windows, event_views, sampler, group_count, collate_auxiliary)

    def _collate_examples(
        self,
        dataset: SequenceWindows,
        event_views: np.ndarray | None,
        sampler: NegativeSampler,
        group_count: int,
        collate_auxiliary: AuxiliaryCollator | None,
        indices: np.ndarray,
        rng: np.random.Generator,
    ) -> SequenceBatch:
        windows = dataset[indices]
        predictions, label_ids_TL, weights_TL = build_labels(windows, self.config.types, self.config.network)
        group_offsets = _split_groups(predictions.window_indices_T, group_count)
        batch = self._collate_inputs(windows, predictions, group_offsets, True, event_views)._replace(
            targets=sampler.build_targets(label_ids_TL, weights_TL, predictions.window_indices_T, group_offsets, rng)
        )
        if collate_auxiliary and len(windows):
            batch = batch._replace(auxiliary=collate_auxiliary(batch, windows, rng))
        return batch if self.sparse_features is None else self._add_lookup(batch, self.sparse_features)

    def _collate_inputs(
        self,
        windows: SequenceWindows,
        predictions: Predictions,
        group_offsets: np.ndarray,
        is_training: bool,
        event_views: np.ndarray | None = None,
    ) -> SequenceBatch:
        sequences, view_count = windows.sequences, len(self.views)
        # In training, the event after a window is its last label, and its co-occurrences are the sequence's own too.
        ends = windows.ends + 1 if is_training and self.neighbor_reader else windows.ends
        views, view_starts = np.zeros(0, np.uint8) if event_views is None else event_views, windows.starts
        if self.partitioner and event_views is None:
            extended = SequenceWindows(sequences, windows.sequence_starts, windows.starts, ends)
            views, view_starts = self.partitioner.assign_views(extended), lengths_to_offsets(extended.lengths)

        token_events, offsets = token_packing.split_segments(
            windows.starts, ends, views, view_starts, self.views.start, view_count
        )
        slots, fields = token_packing.pack_tokens(
            token_events,
            offsets,
            windows.sequence_starts,
            windows.ends,
            view_count,
            # A CUDA graph needs rows of a constant width.
            self.config.network.window if is_training else 1,
            sequences.item_ids,
            sequences.event_types,
            sequences.real_timestamps,
            sequences.order_starts,
        )
        located = token_packing.locate_predictions(
            *predictions, group_offsets, token_events, offsets, slots, view_count
        )
        neighbors = self.neighbor_reader and self.neighbor_reader.read_neighbors(
            sequences.item_ids[token_events], offsets, slots, fields.shape[1:]
        )
        inputs: list[Any] = [*map(torch.from_numpy, (*fields, *located)), neighbors]
        return SequenceBatch(*inputs)

    def _add_lookup(self, batch: SequenceBatch, features: sparse.csr_array) -> SequenceBatch:
        """Replace the batch's item ids, in place, by indices into its distinct items."""
        assert batch.targets
        id_tensors = [batch.item_ids_RW, batch.targets.candidate_ids_CG]
        id_tensors += [batch.auxiliary.item_ids_RW] if isinstance(batch.auxiliary, SequenceBatch) else []
        id_arrays = tuple(tensor.numpy().reshape(-1) for tensor in id_tensors)
        ids_U, rows_Q = _localize_items(
            id_arrays, features.indptr, features.indices, self._item_positions.array, self._row_flags.array
        )
        lookup = EmbeddingLookup(torch.from_numpy(ids_U), torch.from_numpy(rows_Q), batch.neighbors)
        return batch._replace(neighbors=None, lookup=lookup)


def _split_groups(window_indices_T: np.ndarray, group_count: int) -> np.ndarray:
    """Return the offsets of about equal groups of predictions, each of whole windows."""
    count = len(window_indices_T)
    if group_count == 1 or not count:
        return np.array([0] + [count] * group_count)
    starts = np.searchsorted(window_indices_T, window_indices_T[np.arange(group_count) * count // group_count])
    return np.append(starts, count)


@jit
def _localize_items(
    id_arrays: tuple[np.ndarray, ...],
    indptr: np.ndarray,
    rows: np.ndarray,
    positions: np.ndarray,
    row_flags: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ids, starting with 0, and their distinct table rows. The last two arguments are scratch."""
    capacity = 1
    for ids in id_arrays:
        capacity += len(ids)
    distinct_ids, count, positions[0] = np.zeros(capacity, np.int64), 1, 1
    for ids in id_arrays:
        for index in range(len(ids)):
            prefetch_element(indptr, ids[index])
            if not positions[ids[index]]:
                distinct_ids[count], positions[ids[index]], count = ids[index], count + 1, count + 1
            ids[index] = positions[ids[index]] - 1

    entry_count = 0
    for item in distinct_ids[:count]:
        entry_count, positions[item] = entry_count + indptr[item + 1] - indptr[item], 0
        prefetch_element(rows, indptr[item])
        prefetch_element(row_flags, item)
    distinct_rows, row_count = np.empty(entry_count + 1, np.int64), 0
    for item in distinct_ids[:count]:
        for entry in range(indptr[item], indptr[item + 1]):
            row = np.uint32(rows[np.uint64(entry)])
            distinct_rows[row_count] = row
            row_count, row_flags[row] = row_count + 1 - row_flags[row], 1
    for row in distinct_rows[:row_count]:
        row_flags[row] = 0
    return distinct_ids[:count], distinct_rows[:row_count]

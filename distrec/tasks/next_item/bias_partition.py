"""The bias partition: the view that each event of a history belongs to."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from distrec.config.next_item import NetworkConfig
from distrec.core.arrays import lengths_to_offsets
from distrec.core.jit import jit
from distrec.data.sequences import SequenceWindows

WHOLE, POPULAR, PERSONAL, OTHER = range(4)
VIEW_NAMES = ("whole", "popular", "personal", "other")
VIEW_COUNT = len(VIEW_NAMES)


@dataclass(frozen=True)
class BiasPartitioner:
    popularity: np.ndarray
    attributes: sparse.csr_array
    config: NetworkConfig

    def assign_views(self, windows: SequenceWindows) -> np.ndarray:
        """Return the bias view of each token.

        With `causal`, a token is ranked among the `window` events that end with it, so later events never change its
        view. Otherwise it is ranked among the last `window` events of its window, or of each earlier such run.
        """
        return _assign_views(
            windows.sequences.item_ids,
            windows.sequence_starts if self.config.causal else windows.starts,
            windows.starts,
            windows.ends,
            self.config.window,
            self.config.causal,
            self.popularity,
            self.attributes.indptr,
            self.attributes.indices,
            np.zeros(self.attributes.shape[1], np.int64),
            float(self.config.popular_share),
            float(self.config.personal_share),
        )


@dataclass(frozen=True)
class ViewSegments:
    """Tokens regrouped by window and view. Segment `window * VIEW_COUNT + view` keeps the window's order."""

    token_indices: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_windows(cls, windows: SequenceWindows, whole: bool, views: np.ndarray | None) -> ViewSegments:
        """Each token goes to the whole view if `whole`, and to its bias view if `views` is given."""
        first_segments = windows.window_indices * VIEW_COUNT
        segments = np.concatenate([first_segments] * whole + ([] if views is None else [first_segments + views]))
        offsets = lengths_to_offsets(np.bincount(segments, minlength=len(windows) * VIEW_COUNT))
        return cls(np.argsort(segments, kind="stable") % max(1, len(first_segments)), offsets)


@jit
def _assign_views(
    items: np.ndarray,
    context_starts: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    context_length: int,
    causal: bool,
    popularity: np.ndarray,
    indptr: np.ndarray,
    attributes: np.ndarray,
    attribute_counts: np.ndarray,
    popular_fraction: float,
    personal_fraction: float,
) -> np.ndarray:
    """`attribute_counts` counts the attributes of the events `[low, high)`, which slide from token to token."""
    token_count = 0
    for window in range(len(starts)):
        token_count += ends[window] - starts[window]
    views = np.empty(token_count, np.uint8)
    low = high = token = 0
    for window in range(len(starts)):
        for own in range(starts[window], ends[window]):
            new_high = own + 1 if causal else ends[window] - (ends[window] - 1 - own) // context_length * context_length
            new_low = max(context_starts[window], new_high - context_length)
            overlaps = low <= new_low <= high <= new_high
            for event in range(low, new_low if overlaps else high):
                for entry in range(indptr[items[event]], indptr[items[event] + 1]):
                    attribute_counts[attributes[entry]] -= 1
            for event in range(high if overlaps else new_low, new_high):
                for entry in range(indptr[items[event]], indptr[items[event] + 1]):
                    attribute_counts[attributes[entry]] += 1
            low, high = new_low, new_high

            item, overlap = items[own], 0
            size = indptr[item + 1] - indptr[item]
            for entry in range(indptr[item], indptr[item + 1]):
                overlap += attribute_counts[attributes[entry]]
            popularity_rank = taste_rank = 0
            for event in range(low, high):
                other, other_overlap = items[event], 0
                for entry in range(indptr[other], indptr[other + 1]):
                    other_overlap += attribute_counts[attributes[entry]]
                # Taste is overlap / size. Cross-multiplied, equal tastes compare as equal.
                taste_margin = other_overlap * max(size, 1) - overlap * max(indptr[other + 1] - indptr[other], 1)
                popularity_margin = popularity[other] - popularity[item]
                popularity_rank += (popularity_margin > 0) | ((popularity_margin == 0) & (event < own))
                taste_rank += (taste_margin > 0) | ((taste_margin == 0) & (event < own))
            is_popular = popularity_rank < popular_fraction * (high - low)
            is_personal = len(attributes) > 0 and taste_rank < personal_fraction * (high - low)
            views[token] = OTHER if is_popular == is_personal else POPULAR if is_popular else PERSONAL
            token += 1
    return views

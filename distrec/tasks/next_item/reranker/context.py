"""What the reranker's feature groups share about a batch of requests."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from distrec.data.schema.columns import DAY
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.own_items import compute_order_ages, compute_repeat_scores
from distrec.tasks.next_item.popularity import ItemPopularity

# A retrieval boost that exceeds any difference between model scores, and so makes an item a candidate.
FORCED_BOOST = 500.0


class CandidateItems(NamedTuple):
    """The same candidates on the host and on the device, with the model's log-probabilities."""

    items: np.ndarray
    items_BC: Tensor
    log_probabilities_BC: Tensor
    max_log_probabilities_B: Tensor


@dataclass(frozen=True, eq=False)
class RequestContext:
    """Non-empty `windows`, and the values that are derived from them once per batch."""

    windows: SequenceWindows
    vocabulary: EventTypeVocabulary
    popularity: ItemPopularity
    point_in_time: bool
    # The EASE scores that retrieval has computed, by feature group.
    ease_scores: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def days(self) -> np.ndarray:
        """The day before which each request's trends end: that of the request, but not after the newest data."""
        windows, next_day = self.windows, self.popularity.next_day
        default_days = windows.sequences.timestamps[windows.ends - 1] // DAY if self.point_in_time else next_day
        return np.minimum(np.where(windows.request_times != 0, windows.request_times // DAY, default_days), next_day)

    @cached_property
    def order_ages(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_order_ages(self.windows, self.vocabulary)

    @cached_property
    def repeat_scores(self) -> sparse.csr_array:
        return compute_repeat_scores(self.windows, self.vocabulary, len(self.popularity.popularity))

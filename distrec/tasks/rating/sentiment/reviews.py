"""Tokenized reviews, and their collation into the sentiment model's batches.

Axes: T tokens, N chunks of tokens, R reviews, G groups of one user's reviews, L positions in a group, K networks,
C rating classes, D embedding dimensions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrec.core.arrays import expand_ranges, lengths_to_offsets
from distrec.data import ids
from distrec.tasks.rating.rating_columns import RatingColumns

# Each review is padded with token 0 to a multiple of this, so that most of the pooling is over fixed-size windows.
CHUNK_TOKENS = 8
# A user's reviews are divided into groups of at most this size. A review attends to the others in its group.
MAX_GROUP_SIZE = 16
TOKENS_PER_BATCH = 65_536


class ReviewBatch(NamedTuple):
    """The input of `SentimentModel`."""

    token_ids_T: Tensor
    review_indices_N: Tensor
    ridge_predictions_RK: Tensor
    # D is 0 without a pretrained encoder.
    pretrained_embeddings_RD: Tensor
    group_indices_R: Tensor
    group_positions_R: Tensor
    # True at each review, and in the last column, whose zero key keeps attention defined for a group of one review.
    key_mask_GL: Tensor
    folds_R: Tensor
    # The rating as a distribution over the classes. The row and the weight are 0 for a review without a rating.
    labels_RC: Tensor
    sample_weights_R: Tensor

    def to(self, device: torch.device) -> ReviewBatch:
        return ReviewBatch(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True)
class TokenizedTexts:
    """Review n has the tokens `tokens[offsets[n] : offsets[n + 1]]` and the pretrained embedding `vectors[n]`."""

    tokens: np.ndarray
    offsets: np.ndarray
    vectors: np.ndarray

    def take(self, indices: np.ndarray) -> TokenizedTexts:
        starts, ends = self.offsets[indices], self.offsets[indices + 1]
        tokens = self.tokens[expand_ranges(starts, ends)[0]]
        return TokenizedTexts(tokens, lengths_to_offsets(ends - starts), self.vectors[indices])

    @classmethod
    def concatenate(cls, chunks: list[TokenizedTexts]) -> TokenizedTexts:
        lengths = np.concatenate([np.diff(chunk.offsets) for chunk in chunks])
        tokens, vectors = zip(*((chunk.tokens, chunk.vectors) for chunk in chunks), strict=True)
        return cls(np.concatenate(tokens), lengths_to_offsets(lengths), np.concatenate(vectors))


def assign_folds(user_hashes: np.ndarray, fold_count: int) -> np.ndarray:
    return ids.splitmix64(user_hashes) % fold_count


def compute_group_offsets(users: np.ndarray) -> np.ndarray:
    """The offsets of the groups of reviews. `users` has each review's user, and is sorted."""
    return np.append(np.flatnonzero(_get_segment_positions(users) % MAX_GROUP_SIZE == 0), len(users))


class ReviewDataset:
    """A dataset whose examples are groups of one user's reviews. `classes` are the rating classes, ascending."""

    def __init__(
        self,
        rows: RatingColumns,
        texts: TokenizedTexts,
        ridge_predictions: np.ndarray,
        folds: np.ndarray,
        classes: list[float],
    ) -> None:
        self.rows, self.texts, self.ridge_predictions, self.folds = rows, texts, ridge_predictions, folds
        self.classes = np.array(classes, np.float32)
        self.sample_weights = rows.sample_weights.astype(np.float32)
        self.group_offsets = compute_group_offsets(rows.users)

    def iter_batches(self) -> Iterator[ReviewBatch]:
        """All reviews in order, in batches of about `TOKENS_PER_BATCH` tokens."""
        padded_offsets = self.texts.offsets[self.group_offsets] + CHUNK_TOKENS * self.group_offsets
        batch_indices = padded_offsets[:-1] // TOKENS_PER_BATCH
        if len(batch_indices):
            boundaries = np.flatnonzero(np.diff(batch_indices)) + 1
            yield from map(self.collate_batch, np.split(np.arange(len(batch_indices)), boundaries))

    def collate_batch(self, groups: np.ndarray) -> ReviewBatch:
        """The batch, on the CPU, of the groups with the indices `groups`, which must not be empty."""
        review_indices, group_indices = expand_ranges(self.group_offsets[groups], self.group_offsets[groups + 1])
        texts = self.texts.take(review_indices)
        lengths = np.diff(texts.offsets)
        chunk_counts = (lengths + 1) // CHUNK_TOKENS + 1
        # Padding on both sides keeps each convolution window within one review.
        starts = lengths_to_offsets(chunk_counts)[:-1] * CHUNK_TOKENS + 1
        token_ids = np.zeros(chunk_counts.sum() * CHUNK_TOKENS, np.int64)
        token_ids[expand_ranges(starts, starts + lengths)[0]] = texts.tokens
        group_positions = _get_segment_positions(group_indices)
        key_mask = np.zeros((len(groups), group_positions.max() + 2), bool)
        key_mask[group_indices, group_positions] = key_mask[:, -1] = True
        return ReviewBatch(
            token_ids_T=torch.from_numpy(token_ids),
            review_indices_N=torch.from_numpy(np.repeat(np.arange(len(review_indices)), chunk_counts)),
            ridge_predictions_RK=torch.from_numpy(self.ridge_predictions[review_indices]),
            pretrained_embeddings_RD=torch.from_numpy(texts.vectors),
            group_indices_R=torch.from_numpy(group_indices),
            group_positions_R=torch.from_numpy(group_positions),
            key_mask_GL=torch.from_numpy(key_mask),
            folds_R=torch.from_numpy(self.folds[review_indices]).long(),
            labels_RC=torch.from_numpy(_to_soft_labels(self.rows.ratings[review_indices], self.classes)),
            sample_weights_R=torch.from_numpy(self.sample_weights[review_indices]),
        )


def _get_segment_positions(segment_ids: np.ndarray) -> np.ndarray:
    """Each element's position within its segment. `segment_ids` is sorted."""
    return np.arange(len(segment_ids)) - np.searchsorted(segment_ids, segment_ids)


def _to_soft_labels(ratings: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each rating as the distribution over its two nearest classes that has it as its mean. NaN gives zeros."""
    class_indices = np.arange(len(classes))
    positions = np.interp(ratings, classes, class_indices)
    return np.nan_to_num(np.maximum(1 - np.abs(positions[:, None] - class_indices), 0)).astype(np.float32)

"""Linear cross-entropy over candidate sets, fused with its gradient, so that only one chunk of logits exists at a time.

Targets are divided into groups that each have their own candidates, which keeps the cost linear in the batch size.
Axes: T targets of a group, G groups, L labels of a target, C candidates of a group, P pairs, D embedding dimension.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# A CPU's chunk should stay in its cache. A GPU is faster with few, large ones.
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 3_200_000, 512_000_000


class SoftmaxTargets(NamedTuple):
    """The labels and candidates of a batch. Padding the first axis of any field with zeros does not change the loss."""

    candidate_ids_CG: Tensor
    # The logQ correction: one over the probability that the candidate is in the set, or 0 for padding.
    inverse_probabilities_CG: Tensor
    # Indices into the group's candidates, and their weights in the loss.
    labels_TGL: Tensor
    label_weights_TGL: Tensor
    # (target, group, candidate + 1) for which the correction does not apply, because the target's own window
    # guarantees the candidate. None if the candidates are not sampled.
    certain_pairs_P3: Tensor | None


def compute_softmax_loss(
    queries_TGD: Tensor, candidates_CGD: Tensor, targets: SoftmaxTargets, dtype: torch.dtype
) -> Tensor:
    """Return the summed loss. Matrix products run in `dtype`."""
    return _FusedSoftmaxLoss.apply(queries_TGD, candidates_CGD, targets, dtype)


class _FusedSoftmaxLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, queries_TGD: Tensor, candidates_CGD: Tensor, targets: SoftmaxTargets, dtype: torch.dtype
    ) -> Tensor:
        queries_GTD, candidates_GCD = (
            each.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
            for each in (queries_TGD, candidates_CGD)
        )
        labels_GTL, weights_GTL = targets.labels_TGL.transpose(0, 1), targets.label_weights_TGL.transpose(0, 1)
        corrections_GC = targets.inverse_probabilities_CG.T.log().to(dtype)
        total_weights_GT1 = weights_GTL.sum(2, keepdim=True)
        weighted_queries_GTD = (queries_GTD * total_weights_GT1).to(dtype)
        label_fractions_GTL = (weights_GTL / total_weights_GT1.clamp(min=1e-30)).neg_().to(dtype)

        query_gradient_GTD = torch.empty_like(queries_GTD)
        candidate_gradient_GCD = torch.zeros_like(candidates_GCD, dtype=candidates_CGD.dtype)
        probabilities_GTL = torch.empty_like(weights_GTL)
        for groups, rows in _split_chunks(queries_GTD, len(candidates_CGD), targets.certain_pairs_P3 is None):
            logits_GTC = torch.baddbmm(
                corrections_GC[groups, None], queries_GTD[groups, rows], candidates_GCD[groups].mT
            )
            if targets.certain_pairs_P3 is not None:
                _remove_corrections(logits_GTC, corrections_GC[groups], targets.certain_pairs_P3, groups.start)
            errors_GTC = torch.softmax(logits_GTC, dim=2, out=logits_GTC)
            probabilities_GTL[groups, rows] = errors_GTC.gather(2, labels_GTL[groups, rows])
            errors_GTC.scatter_add_(2, labels_GTL[groups, rows], label_fractions_GTL[groups, rows])
            query_gradient_GTD[groups, rows] = errors_GTC @ candidates_GCD[groups]
            candidate_gradient_GCD[groups] += errors_GTC.mT @ weighted_queries_GTD[groups, rows]
        context.save_for_backward(query_gradient_GTD * total_weights_GT1, candidate_gradient_GCD)
        return -(probabilities_GTL.clamp(min=torch.finfo(torch.float32).tiny).log() * weights_GTL).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(each.transpose(0, 1) * gradient for each in context.saved_tensors), None, None


def _split_chunks(queries_GTD: Tensor, candidate_count: int, splits_groups: bool) -> list[tuple[slice, slice]]:
    """Return the groups and the targets of each chunk. A sampled group is small, and is never split."""
    group_count, target_count, _ = queries_GTD.shape
    chunk_rows = max(32, (CPU_CHUNK_SIZE if queries_GTD.is_cpu else GPU_CHUNK_SIZE) // candidate_count // 32 * 32)
    group_step, row_step = max(1, chunk_rows // target_count), chunk_rows if splits_groups else target_count
    return [
        (slice(group, group + group_step), slice(row, row + row_step))
        for group in range(0, group_count, group_step)
        for row in range(0, target_count, row_step)
    ]


def _remove_corrections(logits_GTC: Tensor, corrections_GC: Tensor, pairs_P3: Tensor, first_group: int) -> None:
    """Pairs that are padding or belong to another chunk add 0, each to another logit to avoid atomic contention."""
    group_count, target_count, candidate_count = logits_GTC.shape
    targets_P, groups_P, candidates_P = pairs_P3[:, 0], pairs_P3[:, 1] - first_group, pairs_P3[:, 2] - 1
    is_valid_P = (candidates_P >= 0) & (groups_P >= 0) & (groups_P < group_count)
    corrections_P = corrections_GC[groups_P * is_valid_P, candidates_P * is_valid_P]
    offsets_P = (groups_P * target_count + targets_P) * candidate_count + candidates_P
    spread_P = torch.arange(len(pairs_P3), device=pairs_P3.device) % logits_GTC.numel()
    logits_GTC.view(-1).scatter_add_(0, offsets_P.where(is_valid_P, spread_P), corrections_P * -1 * is_valid_P)

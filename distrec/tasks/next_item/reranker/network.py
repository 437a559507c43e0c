"""The reranker's network. Axes: B requests, C candidates, F and R features, M members, H hidden units.

It is the mean of a few small members. Each is fitted without one fold of the validation users, so every validation
request can be scored by a member that has not seen it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distrec.core.devices import to_device
from distrec.core.distributed import LossOutput
from distrec.data import ids
from distrec.data.sequences import SequenceWindows
from distrec.tasks.next_item.reranker.base_features import COLUMNS
from distrec.tasks.next_item.reranker.features import RerankerFeatures, list_feature_names
from distrec.tasks.next_item.reranker.request_features import REQUEST_FEATURE_NAMES

ENSEMBLE_SIZE = 4
HIDDEN_SIZE = 24
# Priors on the weights, against a loss summed over all rows: with few rows, the scores stay near the model's.
LINEAR_PENALTY, HIDDEN_PENALTY, GATE_PENALTY = 2.0, 10.0, 1000.0


@dataclass(frozen=True)
class RerankerBatch:
    """Held-out requests with a label among their candidates. `labels_BC` holds each label's weight."""

    candidate_features_BCF: Tensor
    request_features_BR: Tensor
    allowed_BC: Tensor
    labels_BC: Tensor
    folds_B: Tensor

    def __len__(self) -> int:
        return len(self.folds_B)

    def __getitem__(self, rows: np.ndarray) -> RerankerBatch:
        rows_B = to_device(rows, self.folds_B.device)
        return RerankerBatch(*(column.index_select(0, rows_B) for column in vars(self).values()))


def is_new_item(features_BCF: Tensor) -> Tensor:
    return features_BCF[:, :, COLUMNS["popularity"]] == 0


def assign_folds(windows: SequenceWindows) -> np.ndarray:
    """The fold of each held-out request's user, from a hash of their first two events."""
    sequences, first = windows.sequences, windows.sequence_starts
    hashes = ids.splitmix64(ids.splitmix64(sequences.timestamps[first]) ^ sequences.item_ids[first])
    return ids.splitmix64(hashes ^ sequences.item_ids[first + 1]) % ENSEMBLE_SIZE


class Reranker(nn.Module):
    """Adds a linear term and a hidden layer to the model's score. The request's features modulate both.

    Args:
        candidate_count: The number of items that are rescored per request.
        feature_groups: Keys of `FEATURE_GROUPS`, starting with `base`.
        row_count: The number of training requests over all workers, which scales the penalties.

    Attributes:
        cart: The reranker of requests for an open order, if they have their own.
    """

    mean: Tensor
    scale: Tensor
    request_mean: Tensor
    request_scale: Tensor
    new_item_odds: Tensor
    cart: Reranker | None

    def __init__(self, candidate_count: int, feature_groups: Sequence[str] = ("base",), row_count: int = 1) -> None:
        super().__init__()
        self.candidate_count, self.feature_groups, self.row_count = candidate_count, tuple(feature_groups), row_count
        feature_count, request_feature_count = len(list_feature_names(feature_groups)), len(REQUEST_FEATURE_NAMES)
        self.register_module("cart", None)
        unit_count = ENSEMBLE_SIZE * HIDDEN_SIZE
        # A scale is 0 for a feature that was constant in training, such as a trend in a log without times.
        for prefix, size in (("", feature_count), ("request_", request_feature_count)):
            self.register_buffer(f"{prefix}mean", torch.zeros(size))
            self.register_buffer(f"{prefix}scale", torch.zeros(size))
        # Observed over expected labels among the items without events. At 0, the network scores those too.
        self.register_buffer("new_item_odds", torch.zeros(()))
        self.linear = nn.Parameter(torch.zeros(ENSEMBLE_SIZE, feature_count))
        self.hidden = nn.Parameter(torch.randn(unit_count, feature_count) * feature_count**-0.5 / 2)
        self.bias = nn.Parameter(torch.zeros(unit_count))
        self.output = nn.Parameter(torch.zeros(ENSEMBLE_SIZE, HIDDEN_SIZE))
        self.request_hidden = nn.Parameter(torch.zeros(unit_count, request_feature_count))
        self.request_gate = nn.Parameter(torch.zeros(ENSEMBLE_SIZE * feature_count, request_feature_count))

    def score_candidates(self, features: RerankerFeatures, folds_B: Tensor | None = None) -> Tensor:
        """The members' mean, or with `folds_B` the score of the member that was fitted without each row."""
        scores_BCM = self._score_members(*features)
        if folds_B is None:
            return scores_BCM.mean(2)
        return scores_BCM.take_along_dim(folds_B[:, None, None], dim=2)[:, :, 0]

    @torch.no_grad()
    def apply_popularity_penalty(self, novelty: float) -> None:
        """Subtract `novelty` from a score for each unit of log-popularity, unless that feature is constant."""
        scale = self.scale[COLUMNS["popularity"]]
        self.linear[:, COLUMNS["popularity"]] -= torch.where(scale > 0, novelty / scale, 0)

    def calibrate_new_items(self, scores_BC: Tensor, features_BCF: Tensor, allowed_BC: Tensor) -> Tensor:
        """Give the items without events the model's odds against the other candidates, times `new_item_odds`."""
        is_new_BC, model_scores_BC = is_new_item(features_BCF), features_BCF[:, :, COLUMNS["score"]]
        both_2BC = torch.stack([scores_BC, model_scores_BC])
        total_B, model_total_B = both_2BC.masked_fill_(is_new_BC | ~allowed_BC, -torch.inf).logsumexp(2)
        calibrated_BC = model_scores_BC + (total_B - model_total_B).nan_to_num(0)[:, None] + self.new_item_odds.log()
        return torch.where(is_new_BC & (self.new_item_odds > 0), calibrated_BC, scores_BC)

    def forward(self, batch: RerankerBatch) -> LossOutput:
        scores_BMC = self._score_members(batch.candidate_features_BCF.float(), batch.request_features_BR).mT
        log_probabilities_BMC = scores_BMC.masked_fill(~batch.allowed_BC[:, None], -1e4).log_softmax(2)
        losses_BM = -(log_probabilities_BMC * batch.labels_BC[:, None]).sum(2)
        is_fitted_BM = batch.folds_B[:, None] != torch.arange(ENSEMBLE_SIZE, device=batch.folds_B.device)
        penalty = LINEAR_PENALTY * self.linear.square().sum() + GATE_PENALTY * self.request_gate.square().sum()
        for weights in (self.hidden, self.request_hidden, self.output):
            penalty = penalty + HIDDEN_PENALTY * weights.square().sum()
        count = len(batch)
        return ((losses_BM * is_fitted_BM).sum() + penalty * count / self.row_count) / (ENSEMBLE_SIZE - 1), count

    def _score_members(self, features_BCF: Tensor, request_features_BR: Tensor) -> Tensor:
        request_BR = (request_features_BR - self.request_mean) * self.request_scale
        # Standardization is linear, so it is folded into the weights rather than applied to every candidate.
        hidden_HF = self.hidden * self.scale
        biases_BH = F.linear(request_BR, self.request_hidden, self.bias - hidden_HF @ self.mean)
        hidden_BCH = F.linear(features_BCF, hidden_HF).add_(biases_BH[:, None]).relu_()
        linear_BMF = F.linear(request_BR, self.request_gate, self.linear.flatten()).unflatten(1, (ENSEMBLE_SIZE, -1))
        linear_BMF = linear_BMF * self.scale
        residuals_BC1 = features_BCF[:, :, COLUMNS["score"], None]
        direct_BCM = (features_BCF @ linear_BMF.mT) + (residuals_BC1 - (linear_BMF @ self.mean)[:, None])
        return direct_BCM + F.linear(hidden_BCH, torch.block_diag(*self.output))

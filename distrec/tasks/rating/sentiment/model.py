"""SCS, the sentiment model: an ensemble of K networks that predict a review's rating from its text.

The networks share no weights. Network k is not trained on fold k of the users, and scores the reviews of that fold.
They are batched along the K axis, so that one training loop trains them all.

Axes: T tokens, N chunks of tokens, R reviews, G groups of one user's reviews, L positions in a group, K networks,
W kernel offsets, D and E hidden dimensions, C rating classes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distrec.core.distributed import LossOutput
from distrec.nn.dropout import Dropout
from distrec.nn.embedding import EmbeddingTable
from distrec.tasks.rating.sentiment.reviews import CHUNK_TOKENS, ReviewBatch

# The ridge prediction is one input feature among many. Without this factor its weights would converge too slowly.
RIDGE_FEATURE_SCALE = 3
KERNEL_SIZE = 3


@dataclass(frozen=True)
class SentimentModelConfig:
    hidden_size: int
    vocab_size: int
    # The dimension of a pretrained encoder's embeddings, or 0 without one.
    pretrained_dim: int
    classes: list[float]
    # For each network, the number of its training reviews in each class.
    class_counts: list[list[float]]

    @property
    def network_count(self) -> int:
        return len(self.class_counts)


class EnsembleLinear(nn.Module):
    """One linear layer per network."""

    def __init__(self, network_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(network_count, in_features, out_features) * 0.1 * in_features**-0.5)
        self.bias = nn.Parameter(torch.zeros(network_count, out_features))

    def forward(self, inputs_RKD: Tensor) -> Tensor:
        return torch.einsum("rkd,kde->rke", inputs_RKD, self.weight) + self.bias


class _EnsembleConvolution(torch.autograd.Function):
    """One convolution over the tokens per network. On a CPU, PyTorch's grouped convolution takes five times as long."""

    @staticmethod
    def forward(context: Any, inputs_KTD: Tensor, filters_WKDD: Tensor) -> Tensor:
        context.save_for_backward(inputs_KTD, filters_WKDD)
        length = inputs_KTD.shape[1] - KERNEL_SIZE + 1
        outputs_KTD = inputs_KTD[:, :length] @ filters_WKDD[0]
        for offset in range(1, KERNEL_SIZE):
            outputs_KTD.baddbmm_(inputs_KTD[:, offset : offset + length], filters_WKDD[offset])
        return outputs_KTD

    @staticmethod
    def backward(context: Any, gradient_KTD: Tensor) -> tuple[Tensor, Tensor]:
        inputs_KTD, filters_WKDD = context.saved_tensors
        windows = [slice(offset, offset + gradient_KTD.shape[1]) for offset in range(KERNEL_SIZE)]
        input_gradient_KTD = torch.zeros_like(inputs_KTD)
        for window, filters_KDD in zip(windows, filters_WKDD, strict=True):
            input_gradient_KTD[:, window] += gradient_KTD @ filters_KDD.mT
        return input_gradient_KTD, torch.stack([inputs_KTD[:, window].mT @ gradient_KTD for window in windows])


class TextCNNEncoder(nn.Module):
    """Token embeddings, attention over a review's tokens, a convolution, and max pooling."""

    def __init__(self, config: SentimentModelConfig) -> None:
        super().__init__()
        network_count, hidden_size = self.output_shape = config.network_count, config.hidden_size
        self.embeddings = EmbeddingTable(config.vocab_size, network_count * hidden_size, 0.02)
        self.attention_logits = EmbeddingTable(config.vocab_size, network_count, 0.0)
        filters_WKDD = torch.randn(KERNEL_SIZE, network_count, hidden_size, hidden_size)
        self.filters = nn.Parameter(filters_WKDD * (KERNEL_SIZE * hidden_size) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(network_count, hidden_size))

    def forward(self, batch: ReviewBatch) -> Tensor:
        review_count, channel_count = len(batch.folds_R), self.bias.numel()
        attention_TK = self._compute_attention(batch)
        embeddings_TKD = self.embeddings.lookup_embeddings(batch.token_ids_T).unflatten(1, self.output_shape)
        # Each review starts and ends with padding, so no window spans two reviews.
        inputs_KTD = F.pad(embeddings_TKD * attention_TK[..., None], (0, 0, 0, 0, 1, 1)).transpose(0, 1)
        outputs_KTD = _EnsembleConvolution.apply(inputs_KTD, self.filters)
        pooled_NKD1 = F.max_pool2d(outputs_KTD[:, None].permute(0, 3, 1, 2), (1, CHUNK_TOKENS)).permute(3, 0, 1, 2)
        pooled_NE = (pooled_NKD1[..., 0] + self.bias).flatten(1)
        indices_NE = batch.review_indices_N[:, None].expand(-1, channel_count)
        pooled_RE = pooled_NE.new_zeros(review_count, channel_count).scatter_reduce(0, indices_NE, pooled_NE, "amax")
        return pooled_RE.unflatten(1, self.output_shape)

    def _compute_attention(self, batch: ReviewBatch) -> Tensor:
        """A softmax over each review's tokens, multiplied by the number of its tokens."""
        token_mask_T1 = (batch.token_ids_T > 0).float()[:, None]
        weights_TK = (2 * self.attention_logits.lookup_embeddings(batch.token_ids_T).tanh()).exp() * token_mask_T1
        sums_NE = torch.cat([weights_TK, token_mask_T1], 1).unflatten(0, (-1, CHUNK_TOKENS)).sum(1)
        sums_RE = sums_NE.new_zeros(len(batch.folds_R), sums_NE.shape[1]).index_add(0, batch.review_indices_N, sums_NE)
        scales_RK = sums_RE[:, -1:] / sums_RE[:, :-1].clamp(min=1e-6)
        return (weights_TK.unflatten(0, (-1, CHUNK_TOKENS)) * scales_RK[batch.review_indices_N, None]).flatten(0, 1)


class PretrainedProjection(nn.Module):
    """A linear layer on the embeddings of a pretrained encoder."""

    def __init__(self, config: SentimentModelConfig) -> None:
        super().__init__()
        self.network_count = config.network_count
        self.projection = nn.Linear(config.pretrained_dim, config.network_count * config.hidden_size)

    def forward(self, batch: ReviewBatch) -> Tensor:
        embeddings_RD = batch.pretrained_embeddings_RD.float()
        projected_RE = self.projection(F.layer_norm(embeddings_RD, embeddings_RD.shape[1:]))
        return F.gelu(projected_RE).unflatten(1, (self.network_count, -1))


class SentimentModel(nn.Module):
    classes: Tensor
    class_priors: Tensor

    def __init__(self, config: SentimentModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.network_count, feature_count = config.network_count, config.hidden_size + 1
        self.text_encoder = PretrainedProjection(config) if config.pretrained_dim else TextCNNEncoder(config)
        self.dropout = Dropout(dropout)
        self.query = EnsembleLinear(self.network_count, feature_count, feature_count)
        self.output = EnsembleLinear(self.network_count, 2 * feature_count, len(config.classes))
        self.ridge_weight = nn.Parameter(torch.ones(self.network_count))
        self.register_buffer("classes", torch.tensor(config.classes))
        self.register_buffer("class_priors", F.normalize(torch.tensor(config.class_counts) + 1, p=1, dim=1))

    def forward(self, batch: ReviewBatch) -> LossOutput:
        """The summed cross-entropy, averaged over the networks that train on a review, and the rated reviews' count."""
        networks_K = torch.arange(self.network_count, device=batch.folds_R.device)
        weights_RK = batch.sample_weights_R[:, None] * (batch.folds_R[:, None] != networks_K)
        losses_RK = -(self._compute_logits(batch).log_softmax(2) * batch.labels_RC[:, None]).sum(2)
        return (losses_RK * weights_RK).sum() / (self.network_count - 1), (batch.sample_weights_R > 0).sum()

    def predict_scores(self, batch: ReviewBatch) -> Tensor:
        """Each review's expected rating under the network that was not trained on its user."""
        expected_RK = self._compute_logits(batch).softmax(2) @ self.classes
        return expected_RK.gather(1, batch.folds_R[:, None])[:, 0]

    def _compute_logits(self, batch: ReviewBatch) -> Tensor:
        """At initialization, an exponential tilt of the class priors whose mean follows the ridge prediction."""
        mean_K = self.class_priors @ self.classes
        centered_KC = self.classes - mean_K[:, None]
        deviation_K = (self.class_priors * centered_KC**2).sum(1).sqrt()
        ridge_RK1 = ((batch.ridge_predictions_RK - mean_K) / deviation_K)[..., None]
        features_RKE = torch.cat([self.dropout(self.text_encoder(batch)), RIDGE_FEATURE_SCALE * ridge_RK1], 2)
        inputs_RKE = torch.cat([features_RKE, self._attend_to_group(features_RKE, batch)], 2)
        tilt_KC = centered_KC * (self.ridge_weight / deviation_K)[:, None]
        return self.output(inputs_RKE) + ridge_RK1 * tilt_KC + self.class_priors.log()

    def _attend_to_group(self, features_RKE: Tensor, batch: ReviewBatch) -> Tensor:
        """Attention from each review to the other reviews in its group."""
        indices, key_mask_GL = (batch.group_indices_R, batch.group_positions_R), batch.key_mask_GL

        def pad_groups(values_RKE: Tensor) -> Tensor:
            padded_GLKE = values_RKE.new_zeros(*key_mask_GL.shape, *values_RKE.shape[1:])
            return padded_GLKE.index_put(indices, values_RKE).transpose(1, 2)

        diagonal_LL = torch.eye(key_mask_GL.shape[1], dtype=torch.bool, device=key_mask_GL.device)
        keys_GKLE = pad_groups(features_RKE)
        context_GKLE = F.scaled_dot_product_attention(
            pad_groups(self.query(features_RKE)), keys_GKLE, keys_GKLE, key_mask_GL[:, None, None] & ~diagonal_LL
        )
        return context_GKLE.transpose(1, 2)[indices]

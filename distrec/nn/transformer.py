"""A Transformer over variable-length sequences that are packed into rows. A block-diagonal mask separates them.

Axes: R rows, W slots of a row, N = R * W tokens, H heads, D hidden size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from distrec.config.next_item import NetworkConfig
from distrec.nn.dropout import Dropout

_MASKED_LOGIT = -1e9
# cuDNN's kernel, which PyTorch may prefer, is compiled again for every shape.
_ATTENTION_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def create_linear(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


class Transformer(nn.Module):
    """Post-norm blocks with GELU, or with `pre_norm` SASRec's pre-norm blocks with ReLU."""

    def __init__(self, config: NetworkConfig, pre_norm: bool = False) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.causal = config.causal
        self.position_embeddings = nn.Parameter(torch.randn(config.window, config.width) * 0.02)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(_TransformerBlock(config, pre_norm) for _ in range(config.blocks))

    def forward(self, tokens_ND: Tensor, segment_ids_RW: Tensor, positions_RW: Tensor, outputs: Tensor) -> Tensor:
        """Encode the tokens, and return the hidden states of those with the indices `outputs`.

        Args:
            tokens_ND: The input embeddings.
            segment_ids_RW: Equal for the tokens of one sequence, and 0 for padding.
            positions_RW: Each token's position in its sequence. Without `causal`, they count back from its end.
            outputs: Token indices.
        """
        visible_RWW = segment_ids_RW[:, :, None] == segment_ids_RW[:, None, :]
        if not self.causal:
            positions_RW = (visible_RWW.sum(2) - 1 - positions_RW) * (segment_ids_RW > 0)
        mask_RWW = torch.where(visible_RWW.tril_() if self.causal else visible_RWW, 0.0, _MASKED_LOGIT)

        hidden_ND = tokens_ND + self.position_embeddings.index_select(0, positions_RW.flatten())
        hidden_ND = self.dropout(hidden_ND * hidden_ND.shape[1] ** 0.5 if self.pre_norm else self.norm(hidden_ND))
        *inner_blocks, last_block = self.blocks
        for block in inner_blocks:
            hidden_ND = block(hidden_ND, mask_RWW)
        # Inference reads few tokens, so the last block skips the others. Training reads each several times.
        if self.training:
            hidden_ND = last_block(hidden_ND, mask_RWW).index_select(0, outputs)
        else:
            hidden_ND = last_block(hidden_ND, mask_RWW, outputs)
        return self.norm(hidden_ND) if self.pre_norm else hidden_ND


class _TransformerBlock(nn.Module):
    def __init__(self, config: NetworkConfig, pre_norm: bool) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.head_count = config.heads
        hidden_size = config.width
        self.qkv_proj = create_linear(hidden_size, 3 * hidden_size)
        self.out_proj = create_linear(hidden_size, hidden_size)
        self.attention_norm = nn.LayerNorm(hidden_size)
        self.linear1 = create_linear(hidden_size, hidden_size)
        self.linear2 = create_linear(hidden_size, hidden_size)
        self.output_norm = nn.LayerNorm(hidden_size)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden_ND: Tensor, mask_RWW: Tensor, outputs: Tensor | None = None) -> Tensor:
        attended_ND = self._compute_attention(self.attention_norm(hidden_ND) if self.pre_norm else hidden_ND, mask_RWW)
        if outputs is not None:
            hidden_ND, attended_ND = hidden_ND.index_select(0, outputs), attended_ND.index_select(0, outputs)
        hidden_ND = hidden_ND + self.dropout(self.out_proj(attended_ND))
        if self.pre_norm:
            return hidden_ND + self.dropout(self.linear2(self.linear1(self.output_norm(hidden_ND)).relu()))
        hidden_ND = self.attention_norm(hidden_ND)
        return self.output_norm(hidden_ND + self.dropout(self.linear2(F.gelu(self.linear1(hidden_ND)))))

    def _compute_attention(self, hidden_ND: Tensor, mask_RWW: Tensor) -> Tensor:
        projected = self.qkv_proj(hidden_ND).view(*mask_RWW.shape[:2], 3, self.head_count, -1)
        queries, keys, values = projected.transpose(1, 3).unbind(2)
        if hidden_ND.is_cpu:
            logits_RHWW = torch.add(mask_RWW[:, None], queries @ keys.mT, alpha=keys.shape[-1] ** -0.5)
            attended = self.dropout(logits_RHWW.softmax(-1)) @ values
        else:
            with sdpa_kernel(_ATTENTION_BACKENDS):
                attended = F.scaled_dot_product_attention(
                    queries, keys, values, mask_RWW[:, None], self.dropout.active_probability
                )
        return attended.transpose(1, 2).reshape(hidden_ND.shape)

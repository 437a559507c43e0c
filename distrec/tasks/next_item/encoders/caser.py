"""Caser (Tang and Wang, WSDM 2018): horizontal and vertical convolutions over the last few items.

The paper's user embedding is omitted, so that a history can be scored without a user.
Axes: T predictions, L items, D hidden size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distrec.nn.dropout import Dropout
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder

CONTEXT_LENGTH, HORIZONTAL_FILTERS, VERTICAL_FILTERS = 5, 16, 4


class Caser(SequenceEncoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden_size = config.network.width
        self.horizontal = nn.ModuleList(
            nn.Conv1d(hidden_size, HORIZONTAL_FILTERS, height) for height in range(1, CONTEXT_LENGTH + 1)
        )
        self.vertical = nn.Linear(CONTEXT_LENGTH, VERTICAL_FILTERS)
        self.dropout = Dropout(config.network.dropout)
        self.hidden = nn.Linear(CONTEXT_LENGTH * HORIZONTAL_FILTERS + VERTICAL_FILTERS * hidden_size, hidden_size)
        self.output = nn.Linear(hidden_size, hidden_size)

    def encode_batch(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        tokens_T1 = batch.output_tokens[:, None]
        lags_L = torch.arange(CONTEXT_LENGTH - 1, -1, -1, device=tokens_T1.device)
        # Row 0 is the padding before a sequence's start.
        rows_TL = (tokens_T1 - lags_L + 1) * (lags_L <= batch.positions_RW.flatten()[tokens_T1])
        padded_ND = F.pad(self.embed_tokens(batch, inputs_VD), (0, 0, 1, 0))
        context_TDL = padded_ND.index_select(0, rows_TL.flatten()).unflatten(0, rows_TL.shape).mT
        features = [convolution(context_TDL).relu().amax(2) for convolution in self.horizontal]
        features.append(self.vertical(context_TDL).flatten(1))
        return self.output(self.hidden(self.dropout(torch.cat(features, dim=1))).relu())

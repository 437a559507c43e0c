"""GRU4Rec (Hidasi et al., ICLR 2016): one GRU layer over the history. Axes: R rows, W slots, D hidden size."""

import torch
from torch import Tensor, nn

from distrec.nn.dropout import Dropout
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder


class GRU4Rec(SequenceEncoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        hidden_size = config.network.width
        self.dropout = Dropout(config.network.dropout)
        self.cell = nn.GRUCell(hidden_size, 2 * hidden_size)
        self.output = nn.Linear(2 * hidden_size, hidden_size)

    def encode_batch(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        tokens_RWD = self.dropout(self.embed_tokens(batch, inputs_VD)).unflatten(0, batch.positions_RW.shape)
        # The state is reset where a row's next sequence starts.
        continues_RW1 = (batch.positions_RW > 0)[:, :, None]
        states = [tokens_RWD.new_zeros(len(tokens_RWD), self.cell.hidden_size)]
        for tokens_RD, continues_R1 in zip(tokens_RWD.unbind(1), continues_RW1.unbind(1), strict=True):
            states.append(self.cell(tokens_RD, states[-1] * continues_R1))
        return self.output(torch.stack(states[1:], dim=1).flatten(0, 1).index_select(0, batch.output_tokens))

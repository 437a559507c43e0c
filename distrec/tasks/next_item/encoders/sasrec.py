"""SASRec (Kang and McAuley, ICDM 2018): a causal Transformer over the history, with tied item embeddings."""

from torch import Tensor

from distrec.nn.transformer import Transformer
from distrec.tasks.next_item.batch import SequenceBatch
from distrec.tasks.next_item.model import ModelConfig
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder


class SASRec(SequenceEncoder):
    pre_norm = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.encoder = Transformer(config.network, self.pre_norm)

    def encode_batch(self, batch: SequenceBatch, inputs_VD: Tensor) -> Tensor:
        return self.encode_tokens(batch, self.embed_tokens(batch, inputs_VD))

    def encode_tokens(self, batch: SequenceBatch, tokens_ND: Tensor) -> Tensor:
        return self.encoder(tokens_ND, batch.segment_ids_RW, batch.positions_RW, batch.output_tokens)


class PostNormSASRec(SASRec):
    """The encoder that the contrastive and graph baselines were published with. Their losses see a batch's padding."""

    pre_norm = False
    supports_cuda_graph = False

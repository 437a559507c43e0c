"""A complete next-item model outside the distrec package: an MLP on the latest event."""

from torch import nn

from distrec.tasks.model_registry import ModelSpec
from distrec.tasks.next_item.model_specs import BASELINE_DEFAULTS, NEXT_ITEM_TASK
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder


class LastItemEncoder(SequenceEncoder):
    def __init__(self, config):
        super().__init__(config)
        hidden_size = config.network.width
        self.mlp = nn.Sequential(nn.Linear(hidden_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, hidden_size))

    def encode_batch(self, batch, inputs_VD):
        latest_TD = self.embed_tokens(batch, inputs_VD).index_select(0, batch.output_tokens)
        return latest_TD + self.mlp(latest_TD)


SPEC = ModelSpec(
    "last-item",
    NEXT_ITEM_TASK,
    LastItemEncoder,
    defaults=BASELINE_DEFAULTS | {"network.width": 24, "optimiser.learning_rate": 0.02},
    ablations={"narrow": {"network.width": 8}},
    search_space=("network.width=8,16",),
)

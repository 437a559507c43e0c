"""The keys under which a next-item model's weights are stored. They do not follow the modules' attribute names."""

import torch
from torch import nn

from distrec.core.arrays import NamedArrays

# From the components of a `state_dict` key to those of the stored key.
_STORED_NAMES = {
    "item_encoder.table.weight": "items.table.average",
    "event_type_embeddings": "types",
    "neighbor_gains": "mix",
    "position_embeddings": "positions",
    "qkv_proj": "attend",
    "out_proj": "merge",
    "linear1": "expand",
    "linear2": "contract",
}


def export_weights(model: nn.Module) -> NamedArrays:
    return {_to_stored_key(key): tensor.cpu().numpy() for key, tensor in model.state_dict().items()}


def import_weights(model: nn.Module, stored: NamedArrays) -> None:
    keys = {_to_stored_key(key): key for key in model.state_dict()}
    model.load_state_dict({keys.get(key, key): torch.from_numpy(array) for key, array in stored.items()})


def _to_stored_key(key: str) -> str:
    return ".".join(_STORED_NAMES.get(name, name) for name in _STORED_NAMES.get(key, key).split("."))

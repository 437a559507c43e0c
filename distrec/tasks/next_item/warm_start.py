"""Initializing an encoder from one that was trained on another catalog."""

import numpy as np
import pyarrow as pa
import torch

from distrec.config.next_item import NetworkConfig
from distrec.data import ids
from distrec.data.schema.columns import ITEM
from distrec.tasks.next_item.item_features import get_feature_names
from distrec.tasks.next_item.model import NextItemModel

_TABLE_KEY = "item_encoder.table.weight"


def warm_start_from(model: NextItemModel, catalog: pa.Table, base: NextItemModel, base_catalog: pa.Table) -> None:
    """Copy the weights of `base`. Items, attributes, words and event types are matched by name; new ones are kept."""
    state, base_state = model.state_dict(), base.state_dict()
    if _TABLE_KEY not in state:
        return
    row_names = {
        _TABLE_KEY: [_get_row_names(each, model.config.network) for each in (catalog, base_catalog)],
        "event_type_embeddings": [[pa.array(each.config.types.names)] for each in (model, base)],
    }
    for key, blocks in row_names.items():
        source_rows, offset = [], 0
        for names, base_names in zip(*blocks, strict=True):
            indices = ids.lookup_indices(names, base_names).astype(np.int64)
            source_rows.append(np.where(indices < 0, -1, indices + offset))
            offset += len(base_names)
        rows = torch.from_numpy(np.concatenate(source_rows))
        state[key][rows >= 0] = base_state[key].cpu()[rows[rows >= 0]]
    model.load_state_dict(state | {key: base_state[key] for key in state.keys() & base_state.keys() - row_names.keys()})


def _get_row_names(catalog: pa.Table, config: NetworkConfig) -> list[pa.Array]:
    """Return the names of the rows of `ItemEncoder`'s table, block by block."""
    kinds = ["categories", "brands"] * config.categories + ["words"] * config.titles
    feature_names = get_feature_names(catalog)
    return [catalog[ITEM].combine_chunks(), *(feature_names[kind] for kind in kinds)]

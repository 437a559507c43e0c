"""The migrations of stored next-item models, in the order in which they apply."""

from typing import Any

import numpy as np

from distrec.artifacts.migrations import Migration
from distrec.artifacts.model_artifact import MANIFEST_FILE, ModelArtifact
from distrec.core.arrays import NamedArrays
from distrec.tasks.next_item.reranker.request_features import REQUEST_FEATURE_NAMES


def _disable_time_inputs(manifest: dict[str, Any], _artifact: ModelArtifact) -> dict[str, Any]:
    """A format-1 network has no weights for time gaps, which is the same as zero weights."""
    return manifest | {"network": manifest["network"] | {"time": False}}


def _add_ranking_keys(manifest: dict[str, Any], _artifact: ModelArtifact) -> dict[str, Any]:
    return manifest | {"fallback": None, "ranker_features": ["base"]}


def _add_request_weights(weights: NamedArrays, _artifact: ModelArtifact) -> NamedArrays:
    """Give the reranker's request features zero weight."""
    size = len(REQUEST_FEATURE_NAMES)
    shapes = {
        "request_mean": (size,),
        "request_scale": (size,),
        "request_hidden": (len(weights["hidden"]), size),
        "request_gate": (weights["linear"].size, size),
    }
    return weights | {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


MIGRATIONS: list[Migration] = [
    Migration(1, MANIFEST_FILE, _disable_time_inputs),
    Migration(1, MANIFEST_FILE, _add_ranking_keys),
    Migration(1, "ranker.safetensors", _add_request_weights),
]

"""Serialization of a next-item model, and the `Recommender` that serves it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distrec.artifacts import model_artifact
from distrec.artifacts.migrations import migrate_artifact
from distrec.artifacts.model_artifact import CATALOG_FILE
from distrec.config.next_item import GraphConfig, NetworkConfig
from distrec.core import arrays
from distrec.data.schema.columns import EVENT_TYPE, ITEM, TIME
from distrec.data.sequences import SequenceWindows, UserSequences
from distrec.inference.ivf_index import IvfParameters
from distrec.inference.recommender import Recommender, RecommendRequest
from distrec.inference.top_k import TopKResult
from distrec.tasks.model_registry import get_model_spec
from distrec.tasks.next_item.baselines.counting import create_baseline
from distrec.tasks.next_item.event_types import EventTypeVocabulary
from distrec.tasks.next_item.explanations import explain_recommendations
from distrec.tasks.next_item.item_features import ItemFeatures
from distrec.tasks.next_item.log_profile import TimeProfile
from distrec.tasks.next_item.migrations import MIGRATIONS
from distrec.tasks.next_item.model import ModelConfig, NextItemModel
from distrec.tasks.next_item.request_encoder import RequestEncoder
from distrec.tasks.next_item.reranker.network import Reranker
from distrec.tasks.next_item.statistics import ItemStatistics
from distrec.tasks.next_item.stored_weights import export_weights, import_weights
from distrec.tasks.next_item.top_k_recommender import TopKRecommender

WEIGHTS_FILE = "weights.safetensors"
FEATURES_FILE = "features.safetensors"
INDEX_FILE = "index.safetensors"
RERANKER_FILE = "ranker.safetensors"
STATISTICS_FILE = "statistics.safetensors"


def save_model(
    directory: str,
    name: str,
    model: NextItemModel,
    reranker: Reranker | None,
    fallback: str | None,
    ivf_parameters: IvfParameters | None,
    catalog: pa.Table,
    user_checksums: model_artifact.Checksums,
    **details: Any,
) -> None:
    model_config, statistics = model.config, model.statistics
    if "ease" not in (name, fallback) and not (reranker and "user_ease" in reranker.feature_groups):
        statistics = replace(statistics, relations=statistics.relations.drop_ease())
    contents: dict[str, Any] = {
        WEIGHTS_FILE: export_weights(model),
        CATALOG_FILE: catalog,
        FEATURES_FILE: model_config.features.to_arrays(),
        STATISTICS_FILE: statistics.to_arrays(),
    }
    if reranker is not None:
        contents[RERANKER_FILE] = export_weights(reranker)
        details |= {"candidates": reranker.candidate_count, "ranker_features": reranker.feature_groups}
    if ivf_parameters is not None:
        contents[INDEX_FILE] = ivf_parameters.to_arrays()
    checksums = dict(user_checksums)
    for file_name, content in contents.items():
        checksums |= model_artifact.write_artifact(directory, file_name, content)
    model_artifact.write_manifest(
        directory,
        name,
        checksums,
        **details,
        fallback=fallback,
        network=model_config.network.model_dump(),
        graph=model_config.graph.model_dump(),
        event_types=model_config.types.to_manifest(),
    )


def _load_reranker(artifact: model_artifact.ModelArtifact) -> Reranker:
    arguments = (artifact.manifest["candidates"], artifact.manifest["ranker_features"])
    reranker, weights = Reranker(*arguments), artifact.read_arrays(RERANKER_FILE)
    if "cart.linear" in weights:
        reranker.cart = Reranker(*arguments)
    import_weights(reranker, weights)
    return reranker.eval()


class NextItemRecommender(Recommender):
    def __init__(self, artifact: model_artifact.ModelArtifact, device: torch.device) -> None:
        artifact = migrate_artifact(artifact, MIGRATIONS)
        super().__init__(artifact)
        manifest = artifact.manifest
        self.event_types = EventTypeVocabulary.from_manifest(manifest["event_types"])
        self.request_encoder = RequestEncoder(self.event_types, TimeProfile.from_manifest(manifest.get("times")))
        features = ItemFeatures.from_arrays(artifact.read_arrays(FEATURES_FILE))
        model_config = ModelConfig(
            NetworkConfig(**manifest["network"]),
            GraphConfig(**manifest["graph"]),
            features,
            self.event_types,
        )
        with torch.random.fork_rng(devices=[]):
            model = get_model_spec(manifest["model"]).create_model(model_config)
            reranker = _load_reranker(artifact) if artifact.has_file(RERANKER_FILE) else None
        import_weights(model, artifact.read_arrays(WEIGHTS_FILE))
        model.to(device).eval()
        model.set_statistics(ItemStatistics.from_arrays(artifact.read_arrays(STATISTICS_FILE)))
        self.model, self.reranker = model, reranker
        if manifest["fallback"]:
            self.top_k_recommender = TopKRecommender(create_baseline(manifest["fallback"], model))
        else:
            has_index = artifact.has_file(INDEX_FILE)
            ivf_parameters = IvfParameters.from_arrays(artifact.read_arrays(INDEX_FILE)) if has_index else None
            self.top_k_recommender = TopKRecommender(model, reranker, ivf_parameters)
        self.batch_size = self.top_k_recommender.batch_size

    def recommend_batch(self, request: RecommendRequest, rows: slice) -> TopKResult:
        return self.top_k_recommender.recommend_top_k(request.windows[rows], request.k, request.options)

    def explain_batch(self, request: RecommendRequest, rows: slice, result: TopKResult) -> dict[str, pa.Array]:
        return explain_recommendations(
            self.top_k_recommender, request.windows[rows], result.items, request.options, self.item_ids
        )

    def translate_windows(
        self, windows: SequenceWindows, item_ids: pa.Array, types: EventTypeVocabulary
    ) -> tuple[SequenceWindows, np.ndarray]:
        """Map `windows` from the catalog `item_ids` and the vocabulary `types` to this model's.

        Events on unknown items are dropped, and so are negative events of an unknown type. Also returns the item index
        of the event after each window, or -1.
        """
        sequences, has_real_times = windows.sequences, self.request_encoder.times.has_real_times
        items = self.lookup_item_indices(item_ids)[sequences.item_ids]
        codes = self.event_types.encode_types(pa.array(types.names, pa.string()))[sequences.event_types]
        is_known = (items >= 0) & ((codes >= 0) | ~types.is_negative(sequences))
        translated = replace(
            sequences, item_ids=items, event_types=codes.clip(0).astype(np.uint8), has_real_times=has_real_times
        )
        positions = arrays.lengths_to_offsets(is_known)
        starts, ends = positions[windows.starts], positions[windows.ends]
        has_cart = ends > positions[sequences.get_order_bounds(windows.ends)[0]]
        return SequenceWindows(
            translated.filter_events(is_known),
            positions[windows.sequence_starts],
            starts,
            ends,
            windows.request_times * has_real_times,
            has_cart & self.event_types.has_orders,
        ), items[windows.ends]

    def append_events(self, stored: UserSequences, events: pa.Table, request_time: int) -> UserSequences:
        item_ids, type_names = self.lookup_item_indices(events[ITEM]), events[EVENT_TYPE].combine_chunks()
        return self.request_encoder.append_history(stored, item_ids, events[TIME].to_numpy(), type_names, request_time)

    def build_windows(
        self, sequences: UserSequences, request_times: np.ndarray, has_history: np.ndarray
    ) -> SequenceWindows:
        return self.request_encoder.build_windows(sequences, request_times, has_history)

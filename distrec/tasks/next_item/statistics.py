"""Item popularity, the co-occurrence graph and item relations, of the training split or of all events for the refit."""

from dataclasses import dataclass
from functools import partial

from distrec.config.run import Config
from distrec.core import arrays, storage
from distrec.data import cache
from distrec.data.executor import DataExecutor
from distrec.tasks.next_item.bias_partition import BiasPartitioner
from distrec.tasks.next_item.cooccurrence_graph import CooccurrenceGraph, build_graph, read_graph
from distrec.tasks.next_item.dataset import SequenceDataset
from distrec.tasks.next_item.item_features import ItemFeatures
from distrec.tasks.next_item.item_relations import ItemRelations, write_item_relations
from distrec.tasks.next_item.popularity import ItemPopularity, compute_popularity, read_popularity

# The stored key prefixes, which are also the names of the cache subdirectories.
_POPULARITY_KEY, _GRAPH_KEY, _RELATIONS_KEY = "activity", "graphs", "relations"


@dataclass(frozen=True)
class ItemStatistics:
    popularity: ItemPopularity
    graph: CooccurrenceGraph
    relations: ItemRelations

    @classmethod
    def from_directory(cls, directory: str) -> ItemStatistics:
        return cls(
            read_popularity(storage.join(directory, _POPULARITY_KEY)),
            read_graph(storage.join(directory, _GRAPH_KEY)),
            ItemRelations.from_arrays(arrays.read_arrays(storage.join(directory, _RELATIONS_KEY))),
        )

    @classmethod
    def from_arrays(cls, stored: arrays.NamedArrays) -> ItemStatistics:
        return cls(
            ItemPopularity.from_arrays(arrays.select_prefix(_POPULARITY_KEY, stored)),
            CooccurrenceGraph.from_arrays(arrays.select_prefix(_GRAPH_KEY, stored)),
            ItemRelations.from_arrays(arrays.select_prefix(_RELATIONS_KEY, stored)),
        )

    def to_arrays(self) -> arrays.NamedArrays:
        return {
            **arrays.add_prefix(_POPULARITY_KEY, self.popularity.to_arrays()),
            **arrays.add_prefix(_GRAPH_KEY, self.graph.to_arrays()),
            **arrays.add_prefix(_RELATIONS_KEY, self.relations.to_arrays()),
        }


def prepare_statistics(
    executor: DataExecutor,
    dataset: SequenceDataset,
    features: ItemFeatures,
    catalog_key: str,
    include_held_out: bool,
    config: Config,
    cache_directory: str,
) -> str:
    """Compute or reuse the statistics. Returns the directory for `ItemStatistics.from_directory`."""
    network = config.network
    bias_views = network.views != "whole" and config.graph.kind != "none"
    partition_settings = [network.causal, network.window, network.popular_share, network.personal_share]
    key = cache.compute_key(
        dataset.cache_key,
        catalog_key,
        include_held_out,
        bias_views and partition_settings,
        config.graph.reach,
        config.graph.kept,
        config.ease.model_dump(),
    )

    def build_statistics(directory: str) -> dict[str, int]:
        popularity_directory, graph_directory = (storage.join(directory, key) for key in (_POPULARITY_KEY, _GRAPH_KEY))
        popularity = compute_popularity(executor, dataset, include_held_out, features.item_count, popularity_directory)
        partitioner = BiasPartitioner(popularity, features.get_attribute_matrix(), network)
        build_graph(executor, dataset, include_held_out, partitioner, bias_views, config.graph, graph_directory)
        write_relations = partial(write_item_relations, dataset, include_held_out, popularity, config.ease)
        executor.map_tasks(write_relations, [storage.join(directory, _RELATIONS_KEY)])
        return {"items": features.item_count}

    stage_name = "refit graphs" if include_held_out else "graphs"
    return cache.get_or_build(cache_directory, stage_name, key, build_statistics)[0]

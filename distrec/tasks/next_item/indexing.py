"""Fitting the approximate index of a trained encoder's item embeddings."""

import torch

from distrec.core import telemetry
from distrec.inference import ivf_index
from distrec.tasks.next_item.sequence_encoder import SequenceEncoder
from distrec.tasks.next_item.split_evaluator import SplitEvaluator

# The validation queries, over all workers, on which the probe count is selected.
INDEX_QUERY_COUNT = 500


def fit_index(encoder: SequenceEncoder, evaluator: SplitEvaluator) -> ivf_index.IvfParameters | None:
    """Fit on rank 0 and return the parameters on every worker. None means that all items are scored."""
    requested, distributed = evaluator.config.network.index, evaluator.distributed
    is_large_catalog = len(evaluator.prepared.catalog) >= ivf_index.MIN_INDEXED_ITEM_COUNT
    if not (is_large_catalog if requested == "auto" else requested):
        return None
    scorer = encoder.create_scorer()
    windows = evaluator.get_validation_windows()[: INDEX_QUERY_COUNT // distributed.world_size + 1]
    local_queries = [scorer.encode_queries(windows).cpu()] if len(windows) else []
    queries_BD = torch.cat([batch for batches in distributed.all_gather_object(local_queries) for batch in batches])
    parameters = None
    with telemetry.track_progress("Fitting the index"):
        if distributed.rank == 0:
            parameters = ivf_index.fit_ivf_parameters(scorer.item_embeddings_VD, queries_BD, force=requested is True)
    parameters = distributed.all_gather_object(parameters)[0]
    if parameters:
        cell_count = len(parameters.centroids_CD)
        telemetry.log_message(f"The index searches {parameters.probe_count} of its {cell_count:,} cells")
    else:
        telemetry.log_message("An index would have to search too much of the catalog, so all items are scored")
    return parameters

"""Smoothing item embeddings along the edges of a graph, with no weights and no activation."""

import numpy as np
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from distrec.config.next_item import GraphConfig
from distrec.nn.sparse import CsrMatrix
from distrec.tasks.next_item.cooccurrence_graph import CooccurrenceGraph


def normalize_adjacency(edges: sparse.csr_array) -> sparse.csr_array:
    """Return `D^-1/2 (A + I) D^-1/2`."""
    with_loops = edges + sparse.eye_array(edges.shape[0], dtype=np.float32)
    scale = sparse.diags_array(with_loops.sum(axis=1) ** -0.5)
    return sparse.csr_array(scale @ with_loops @ scale, dtype=np.float32)


def build_view_adjacency(graph: CooccurrenceGraph, views: range) -> sparse.csr_array:
    """Return the normalized graphs of the views, as the blocks of one diagonal."""
    item_count = graph.item_count
    edges = sparse.csr_array((graph.user_counts, graph.neighbors, graph.offsets), (len(graph.offsets) - 1, item_count))
    blocks = [edges[view * item_count : (view + 1) * item_count] for view in views]
    return normalize_adjacency(sparse.block_diag(blocks, format="csr"))


def propagate_embeddings(adjacency: CsrMatrix, items_VD: Tensor, config: GraphConfig, training: bool) -> Tensor:
    """Return the mean of the layers. With several graphs on the diagonal, their embeddings are concatenated."""
    adjacency = adjacency._replace(values=F.dropout(adjacency.values, config.dropout, training))
    initial = items_VD.repeat(len(adjacency.starts) // len(items_VD), 1)
    # Horner's rule: A (X + A (X + ...)) is the sum of the layers.
    total = adjacency @ initial
    for _ in range(config.layers - 1):
        total = adjacency @ (initial + total)
    return (total + initial) / (config.layers + 1) if config.keep_own else total / config.layers

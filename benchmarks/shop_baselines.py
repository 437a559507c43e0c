"""Reference baselines and metrics for `shop_logs.py`. They share no code with distrec."""

import numpy as np
import pandas as pd
from scipy import sparse

EASE_MAX_ITEMS = 4000

type Rankings = list[list[str]]


def compute_metrics(rankings: Rankings, labels: list[set[str]], k: int) -> dict[str, float]:
    """Mean recall, NDCG and MRR at `k` over the requests that have a label."""
    discounts = 1 / np.log2(np.arange(k) + 2)
    rows = []
    for ranking, expected in zip(rankings, labels, strict=True):
        if expected:
            hits = np.flatnonzero([item in expected for item in ranking[:k]])
            ndcg = discounts[hits].sum() / discounts[: len(expected)].sum()
            rows.append((len(hits) / len(expected), ndcg, 1 / (hits[0] + 1) if len(hits) else 0))
    means = np.mean(rows, axis=0)
    return {f"recall@{k}": means[0], f"ndcg@{k}": means[1], f"mrr@{k}": means[2], "requests": len(rows)}


class ItemIndex:
    """Maps item ids to matrix columns, by descending event count."""

    def __init__(self, events: pd.DataFrame) -> None:
        counts = events["item_id"].value_counts()
        self.item_ids = counts.index
        # Breaks ties between equal scores, and fills a ranking that has too few scored items.
        self.prior = (1e-4 * counts / counts.max()).to_numpy(np.float32)
        # Each item's count among the newest tenth of `events`, which are in time order.
        self.trend = (
            events["item_id"][-len(events) // 10 :]
            .value_counts()
            .reindex(self.item_ids, fill_value=0)
            .to_numpy(np.float32)
        )

    def build_matrix(
        self, events: pd.DataFrame, key: str, row_ids: pd.Index | None = None, weights: pd.Series | None = None
    ) -> sparse.csr_array:
        """Sum `weights` (default 1) by `key` and item, with one row for each of `row_ids` (default all)."""
        row_ids = pd.Index(events[key].unique()) if row_ids is None else row_ids
        rows, columns = row_ids.get_indexer(events[key]), self.item_ids.get_indexer(events["item_id"])
        values = np.ones(len(events), np.float32) if weights is None else weights.to_numpy(np.float32)
        is_known = (rows >= 0) & (columns >= 0)
        shape = (len(row_ids), len(self.item_ids))
        return sparse.csr_array((values[is_known], (rows[is_known], columns[is_known])), shape)

    def rank_items(
        self, queries: sparse.csr_array, weights: np.ndarray | sparse.csr_array | None, k: int, exclude_seen: bool
    ) -> Rankings:
        """The top `k` of `queries @ weights`, or of `queries`. `weights` may cover only the first columns."""
        rankings = []
        for start in range(0, queries.shape[0], 512):
            batch = queries[start : start + 512]
            product = batch if weights is None else batch[:, : weights.shape[0]] @ weights
            scores = np.tile(self.prior, (batch.shape[0], 1))
            scores[:, : product.shape[1]] += product.toarray() if sparse.issparse(product) else product
            if exclude_seen:
                scores[batch.nonzero()] = -np.inf
            top = np.argpartition(-scores, k, axis=1)[:, :k]
            top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1), axis=1), 1)
            rankings += self.item_ids.to_numpy()[top].tolist()
        return rankings


def fit_ease(interactions: sparse.csr_array, penalty: float) -> np.ndarray:
    """EASE (Steck, 2019) on the binarized matrix, restricted to the `EASE_MAX_ITEMS` most frequent items."""
    binary = (interactions[:, :EASE_MAX_ITEMS] > 0).astype(np.float32)
    gram = (binary.T @ binary).toarray()
    gram[np.diag_indices_from(gram)] += penalty
    precision = np.linalg.inv(gram)
    weights = precision / -np.diag(precision)
    np.fill_diagonal(weights, 0)
    return weights


def fit_item_knn(interactions: sparse.csr_array) -> sparse.csr_array:
    """Cosine similarities between the columns of the binarized matrix, with the diagonal."""
    binary = (interactions > 0).astype(np.float32)
    normalized = binary @ sparse.diags_array(1 / np.sqrt(binary.sum(axis=0) + 5))
    return (normalized.T @ normalized).tocsr()

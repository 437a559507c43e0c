"""Row-sparse embedding tables, whose step does not grow with the catalog."""

import numpy as np
import pytest
import torch
from scipy import sparse

from distrec.core.distributed import DistributedContext
from distrec.nn.embedding import EmbeddingLookup
from distrec.tasks.next_item.task import NextItemTask
from distrec.training.embedding_optimizer import RowWiseSparseOptimizer
from tests.next_item.support import build_context, generate_interactions, prepare_test_data
from tests.training.support import CPU, list_batches, start_training


@pytest.mark.parametrize("ema_decay", [0, 0.5, 0.995])
def test_lazy_updates_match_a_plain_pass_over_all_rows(ema_decay):
    torch.manual_seed(0)
    rng, table = np.random.default_rng(0), torch.randn(50, 4) * 0.02
    features = sparse.random_array((30, 50), density=0.06, format="csr", dtype=np.float32, rng=0)
    dense_features = torch.from_numpy(features.toarray()).double()
    weights, ema_weights, second_moments = table.double(), table.double(), torch.zeros(50, 1, dtype=torch.float64)
    optimizer = RowWiseSparseOptimizer(table, features, 0.01, 0.5, DistributedContext(CPU))
    for step in range(1, 201):
        ids, upstream = rng.integers(30, size=6), torch.randn(6, 4)
        lookup = EmbeddingLookup(torch.from_numpy(ids), torch.from_numpy(features[ids].indices).long())
        fetched = optimizer.fetch_embeddings(lookup).embeddings_UD
        torch.testing.assert_close(fetched.double(), dense_features[ids] @ weights, atol=1e-4, rtol=1e-4)
        ema_rate = max(1 - ema_decay, 9 / (9 + step))
        optimizer.update_table(lookup, upstream, ema_rate)

        gradient = dense_features[ids].T @ upstream.double()
        second_moments = 0.999 * second_moments + 0.001 * gradient.square().mean(1, keepdim=True)
        weights = weights * (1 - 0.01 * 0.5) - 0.01 * gradient / ((second_moments / (1 - 0.999**step)).sqrt() + 1e-8)
        ema_weights = ema_weights.lerp(weights, ema_rate)
    optimizer.publish_average()
    torch.testing.assert_close(table.double(), ema_weights, atol=1e-4, rtol=1e-4)


def start_with_first_batch(directory, is_sparse):
    settings = {"network.sparse": is_sparse, "network.samples": 16, "optimiser.batch": 16, "refit": False}
    training = start_training(prepare_test_data(*generate_interactions(), directory, **settings))
    return training.trainer, *list_batches(training, 1)


def test_the_loss_equals_that_of_a_dense_table(tmp_path):
    totals = []
    for is_sparse in (False, True):
        trainer, batch = start_with_first_batch(tmp_path, is_sparse)
        torch.manual_seed(0)
        totals.append(trainer.train_step(batch))
    torch.testing.assert_close(*totals)


def test_a_step_writes_only_the_rows_that_it_reads(tmp_path):
    trainer, batch = start_with_first_batch(tmp_path, True)
    [optimizer] = trainer.sparse_tables.values()
    before = optimizer.weights.clone()
    trainer.train_step(batch)
    changed = set((optimizer.weights != before).any(1)[:400].nonzero()[:, 0].tolist())
    tokens = batch.item_ids_RW[batch.segment_ids_RW > 0]
    assert changed == set(batch.lookup.ids_U[torch.cat([tokens, batch.targets.candidate_ids_CG[:, 0]])].tolist())
    assert len(changed) < 100


def test_it_learns_as_well_as_a_dense_table(tmp_path):
    dense, row_sparse = (
        NextItemTask().train_model(
            build_context(*generate_interactions(800), tmp_path, epochs=4, rerank=False, **{"network.sparse": each})
        )
        for each in (False, True)
    )
    assert row_sparse.metrics["test"]["ndcg@10"] > 0.9 * dense.metrics["test"]["ndcg@10"]

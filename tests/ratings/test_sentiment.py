"""The sentiment model."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse

from distrec import InputError
from distrec.core import arrays
from distrec.tasks.rating.dataset import get_shard_uri
from distrec.tasks.rating.sentiment import ngram_ridge, tokenizer
from distrec.tasks.rating.sentiment.model import SentimentModel, SentimentModelConfig, _EnsembleConvolution
from distrec.tasks.rating.sentiment.reviews import ReviewDataset, TokenizedTexts, assign_folds
from distrec.tasks.rating.sentiment.stages import predict_scores
from distrec.tasks.rating.task import RatingTask
from tests.ratings.support import (
    SINGLE_PROCESS,
    build_rating_columns,
    open_context,
    replace_column,
    simulate_events,
    train_model,
)


def test_ensemble_convolution_matches_conv1d_with_gradients():
    torch.manual_seed(0)
    words, filters = torch.randn(2, 11, 4, requires_grad=True), torch.randn(3, 2, 4, 4, requires_grad=True)
    reference = torch.stack([F.conv1d(words[k].T, filters[:, k].permute(2, 1, 0)).T for k in range(2)])
    upstream = torch.randn_like(reference)
    actual, expected = (
        (result, *torch.autograd.grad(result, (words, filters), upstream))
        for result in (_EnsembleConvolution.apply(words, filters), reference)
    )
    torch.testing.assert_close(actual, expected)


def test_ridge_solver_matches_closed_form():
    random = np.random.default_rng(0)
    features, ratings, sample_weights = random.random((40, 8)), random.random(40), random.random((40, 2))
    weights, intercepts = ngram_ridge._solve_ridge(sparse.csr_array(features), ratings, sample_weights, SINGLE_PROCESS)
    design = np.column_stack([features, np.ones(40)])
    for column, column_weights in enumerate(sample_weights.T):
        gram = (design.T * column_weights) @ design + np.diag([ngram_ridge.PENALTY] * 8 + [0])
        assert [*weights[:, column], intercepts[column]] == pytest.approx(
            np.linalg.solve(gram, design.T @ (column_weights * ratings))
        )


def test_score_depends_only_on_reviews_of_the_same_user():
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    classes = [1.0, 2.0, 3.0]
    model = SentimentModel(SentimentModelConfig(4, 30, 0, classes, [[5.0, 5.0, 5.0]] * 3)).eval()
    model.text_encoder.embeddings.weight.normal_()
    offsets = arrays.lengths_to_offsets(np.array([6, 0, 7, 8, 30, 14]))
    texts = TokenizedTexts(random.integers(1, 30, offsets[-1]), offsets, np.zeros((6, 0)))
    rows, ridge_predictions = (
        build_rating_columns([0, 0, 1, 1, 1, 2], range(6), [2] * 6),
        random.random((6, 3), np.float32),
    )

    def score_subset(*indices):
        indices = np.array(indices)
        return predict_scores(
            model,
            ReviewDataset(rows[indices], texts.take(indices), ridge_predictions[indices], rows.users[indices], classes),
        )

    batched_scores = score_subset(*range(6))
    assert batched_scores == pytest.approx(
        np.concatenate([score_subset(0, 1), score_subset(2, 3, 4), score_subset(5)]), abs=1e-5
    )
    assert score_subset(2, 3) != pytest.approx(batched_scores[2:4], abs=1e-4)


@pytest.mark.parametrize("pretrained_dim", [0, 5])
def test_forward_and_backward_need_no_host_data(pretrained_dim):
    """Meta tensors have no values, so any conversion to NumPy or to a Python number raises."""
    classes, offsets = [1.0, 2.0, 3.0], arrays.lengths_to_offsets(np.array([6, 0, 9]))
    texts = TokenizedTexts(np.ones(offsets[-1], np.int32), offsets, np.zeros((3, pretrained_dim), np.float16))
    rows = build_rating_columns([0, 0, 1], range(3), [1, np.nan, 2.5])
    reviews = ReviewDataset(rows, texts, np.zeros((3, 2), np.float32), rows.users, classes)
    batch = reviews.collate_batch(np.arange(2))
    assert batch.labels_RC.tolist() == [[1, 0, 0], [0, 0, 0], [0, 0.5, 0.5]]

    model = SentimentModel(SentimentModelConfig(4, 30, pretrained_dim, classes, [[5.0] * 3] * 2)).to("meta")
    loss, count = model(batch.to(torch.device("meta")))
    loss.backward()
    assert count.is_meta and all(parameter.grad.is_meta for parameter in model.parameters())


def test_scores_are_out_of_fold(tmp_path):
    def prepare_scores(events):
        with open_context(events, tmp_path, "sctd") as context:
            prepared = RatingTask().prepare_data(context)
        shard = prepared.dataset.read_shard(0)
        scores = arrays.read_arrays(get_shard_uri(prepared.sentiment_scores.directory, 0))["training"]
        in_fold = assign_folds(shard.user_ids["hash"], 3)[shard.rows.users] == 0
        return scores, in_fold, prepared.dataset.events.read_shard(0)["row"].to_numpy()[shard.rows.event_rows] - 1

    events = simulate_events()
    before, in_fold, row_indices = prepare_scores(events)
    ratings = events["rating"].to_numpy().copy()
    ratings[row_indices[in_fold]] = 6 - ratings[row_indices[in_fold]]
    after, *_ = prepare_scores(replace_column(events, "rating", ratings))
    assert np.array_equal(before[in_fold], after[in_fold], equal_nan=True)
    assert np.nanmean(np.abs(before - after)[~in_fold]) > 0.1


@pytest.mark.parametrize(
    "words",
    [
        ("非常糟糕", "质量很好", "我买的这个东西"),
        ("แย่มาก", "ยอดเยี่ยม", "สินค้าชิ้นนี้"),
        (" ужасно", " ОТЛИЧНО", " товар"),
        ("👎", "😍", "📦"),
    ],
)
def test_sentiment_model_supports_non_latin_scripts(tmp_path, words):
    events = simulate_events(rating_count=800)
    ratings = events["rating"].to_numpy()
    texts = [words[2] * (1 + row % 3) + words[int(rating > 3)] + words[2] for row, rating in enumerate(ratings)]
    sentiment = train_model(replace_column(events, "text", texts), tmp_path, refit=False).metrics["sentiment"]
    assert sentiment["mse"] < 0.45 * sentiment["mean_mse"]


def test_tokenizer_is_deterministic_and_truncates():
    texts = simulate_events()["text"].combine_chunks()
    assert tokenizer.train_tokenizer([texts], 100) == tokenizer.train_tokenizer([texts[:700], texts[700:]], 100)
    encoded, offsets = tokenizer.encode_texts(
        tokenizer.train_tokenizer([texts], 100), pa.array(["good " * 500, "\x07", "Good"]), 100
    )
    assert offsets.tolist() == [0, 100, 100, 101]
    assert len(set(encoded)) == 1


def test_pretrained_encoder_replaces_token_embeddings(tmp_path):
    import transformers
    from tokenizers import Tokenizer

    events, directory = simulate_events(rating_count=800), tmp_path / "encoder"
    bpe_tokenizer = Tokenizer.from_str(tokenizer.train_tokenizer([events["text"].combine_chunks()], 100))
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe_tokenizer, pad_token="\0").save_pretrained(directory)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=bpe_tokenizer.get_vocab_size(), max_position_embeddings=16, **sizes)
    transformers.BertModel(config).save_pretrained(directory)

    sentiment = train_model(events, tmp_path, sentiment__model=directory).metrics["sentiment"]
    assert sentiment["mse"] < 0.7 * sentiment["mean_mse"]
    (weights,) = tmp_path.glob(".distrec/prepared/scores-*/sentiment_model.safetensors")
    assert arrays.read_arrays(str(weights))["model.text_encoder.projection.weight"].shape[1] == 12
    with pytest.raises(InputError, match="cannot load this encoder"):
        train_model(events, tmp_path, sentiment__model=tmp_path)

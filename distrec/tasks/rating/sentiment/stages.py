"""The sentiment pipeline: tokenize the reviews, train the sentiment model, and score the reviews on an actor pool."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distrec.config.run import Config, OptimizerConfig
from distrec.core import arrays, storage
from distrec.core.distributed import DistributedContext
from distrec.data import cache
from distrec.runtime.executor import Executor
from distrec.tasks.rating.dataset import RatingDataset, RatingShard, get_shard_uri
from distrec.tasks.rating.rating_columns import RatingColumns
from distrec.tasks.rating.reductions import all_reduce_bincount, all_reduce_mean
from distrec.tasks.rating.sentiment import ngram_ridge, pretrained, tokenizer
from distrec.tasks.rating.sentiment.model import SentimentModel, SentimentModelConfig
from distrec.tasks.rating.sentiment.ngram_ridge import NgramRidge
from distrec.tasks.rating.sentiment.reviews import (
    ReviewBatch,
    ReviewDataset,
    TokenizedTexts,
    assign_folds,
    compute_group_offsets,
)
from distrec.training import loop
from distrec.training.batch_sampler import DistributedBatchSampler, LocalRange, get_shard_slices
from distrec.training.checkpoint import CheckpointManager
from distrec.training.data_loader import InMemoryDataLoader
from distrec.training.trainer import GradientTrainer

OPTIMIZER_CONFIG = OptimizerConfig(learning_rate=5e-3, average=0.9)
STEPS_PER_EPOCH, MAX_BATCH_SIZE = 96, 2048
EARLY_STOPPING_PATIENCE = 1


@dataclass(frozen=True)
class SentimentScores:
    # Per shard, two arrays of scores: `training` for the training split, and `all` for the refit.
    directory: str
    training: dict[str, Any]


def score_reviews(
    executor: Executor,
    dataset: RatingDataset,
    config: Config,
    cache_directory: str,
    checkpoints: CheckpointManager | None,
) -> SentimentScores:
    settings = config.sentiment
    # Tasks may have a different working directory, so a local path is made absolute.
    model = os.path.abspath(settings.model) if settings.model and os.path.isdir(settings.model) else settings.model
    tokens_key = cache.compute_key(
        dataset.key, settings.tokens, pretrained.get_encoder_fingerprint(model) if model else None
    )

    def tokenize_shards(directory: str) -> dict[str, int]:
        tokenizer_json = executor.map_tasks(partial(_train_tokenizer, dataset, settings.tokens), dataset.shards[:1])[0]
        stage = partial(_tokenize_shard, dataset, tokenizer_json, settings.tokens, directory)
        if model:
            executor.map_with_model(partial(_bind_encoder, stage, model, settings.tokens), dataset.shards)
        else:
            executor.map_tasks(partial(stage, None), dataset.shards)
        return {"vocabulary": tokenizer.get_vocab_size(tokenizer_json)}

    directory, summary = cache.get_or_build(cache_directory, "reviews", tokens_key, tokenize_shards)
    stage = _SentimentStage(dataset, directory, summary["vocabulary"], config, checkpoints)

    def train_and_score(directory: str) -> dict[str, Any]:
        weights = storage.join(directory, "sentiment_model.safetensors")
        model_config, fit_result = executor.run_training(partial(stage.train_model, weights))
        executor.map_with_model(partial(stage.load_scoring_function, weights, model_config, directory), dataset.shards)
        return asdict(fit_result)

    run_settings = config.model_dump(include={"seed", "epochs", "workers", "sentiment"})
    return SentimentScores(
        *cache.get_or_build(cache_directory, "scores", cache.compute_key(tokens_key, run_settings), train_and_score)
    )


def _train_tokenizer(dataset: RatingDataset, max_tokens: int, _shard_index: int) -> str:
    """Reads training reviews until the sample is full. Each shard is a random sample of the users."""

    def read_training_texts(shard_index: int) -> pa.Array:
        rows = dataset.read_shard(shard_index).rows
        return dataset.read_texts(shard_index, rows[rows.get_training_mask(include_held_out=False)]).drop_null()

    return tokenizer.train_tokenizer(map(read_training_texts, dataset.shards), max_tokens)


def _bind_encoder(
    stage: Callable[..., None], name: str, max_tokens: int, device: torch.device
) -> Callable[[int], None]:
    return partial(stage, pretrained.PretrainedTextEncoder(name, max_tokens, device))


def _tokenize_shard(
    dataset: RatingDataset,
    tokenizer_json: str,
    max_tokens: int,
    directory: str,
    encoder: pretrained.PretrainedTextEncoder | None,
    shard_index: int,
) -> None:
    rows = dataset.read_shard(shard_index).rows
    texts = dataset.read_texts(shard_index, rows)
    review_rows = np.flatnonzero(np.array(texts.is_valid()) & rows.get_training_mask(include_held_out=True))
    texts = texts.take(review_rows)
    vectors = np.zeros((len(texts), encoder.hidden_size if encoder else 0), np.float16)
    if encoder:
        # Encoded separately: an embedding's rounding depends on its batch, and held-out text must not affect training.
        training = rows.get_training_mask(include_held_out=False)[review_rows]
        for mask in (training, ~training):
            vectors[mask] = encoder.encode_texts(texts.filter(mask))
    tokenized = TokenizedTexts(*tokenizer.encode_texts(tokenizer_json, texts, max_tokens), vectors)
    arrays.write_arrays(
        get_shard_uri(directory, shard_index), {"rows": review_rows, **arrays.add_prefix("texts", vars(tokenized))}
    )


@torch.no_grad()
def predict_scores(model: SentimentModel, reviews: ReviewDataset) -> np.ndarray:
    """The out-of-fold sentiment score of every review."""
    scores = [model.predict_scores(batch.to(model.classes.device)).cpu().numpy() for batch in reviews.iter_batches()]
    return np.concatenate([np.zeros(0, np.float32), *scores])


@dataclass(frozen=True)
class _SentimentStage:
    dataset: RatingDataset
    tokens_directory: str
    vocab_size: int
    config: Config
    checkpoints: CheckpointManager | None

    def train_model(self, uri: str, distributed: DistributedContext) -> tuple[SentimentModelConfig, loop.FitResult]:
        """Early stopping uses the out-of-fold error on the training reviews, so no held-out review is read."""
        config, scale = self.config, self.dataset.scale
        local_ranges, rows, texts, folds = self._read_local_reviews(distributed)
        counts = ngram_ridge.count_ngrams(texts.tokens, texts.offsets)
        fold_count, class_count = config.sentiment.folds, len(scale.classes)
        ridge = NgramRidge.fit(counts, rows.ratings, rows.sample_weights, folds, fold_count, distributed)
        reviews = ReviewDataset(rows, texts, ridge.predict_out_of_fold(counts, folds), folds, scale.classes)
        rated, ratings = rows.rated, rows.ratings[rows.rated]
        by_fold = all_reduce_bincount(
            distributed,
            folds[rated] * class_count + scale.find_nearest_classes(ratings),
            fold_count * class_count,
            rows.sample_weights[rated],
        )
        class_counts = (1 - np.eye(fold_count)) @ by_fold.reshape(fold_count, class_count)
        model_config = SentimentModelConfig(
            config.sentiment.width, self.vocab_size, texts.vectors.shape[1], scale.classes, class_counts.tolist()
        )
        torch.manual_seed(config.seed)
        model = SentimentModel(model_config, config.sentiment.dropout)
        review_count = self.dataset.counts["reviews"]
        batch_size = int(np.clip(review_count // STEPS_PER_EPOCH, 16, MAX_BATCH_SIZE))

        def collate_batch(groups: np.ndarray, _rng: np.random.Generator) -> ReviewBatch | None:
            return reviews.collate_batch(groups) if len(groups) else None

        loader = InMemoryDataLoader(
            DistributedBatchSampler(local_ranges, review_count, batch_size, config.seed), collate_batch
        )

        def validate_epoch(_epoch: int) -> loop.Metrics:
            return {"mse": all_reduce_mean(distributed, (predict_scores(model, reviews)[rated] - ratings) ** 2)}

        stopping = loop.EarlyStopping(
            validate_epoch, "mse", False, min(config.epochs, config.sentiment.epochs), EARLY_STOPPING_PATIENCE
        )
        fit_result = loop.fit_model(
            GradientTrainer(model, distributed, OPTIMIZER_CONFIG), loader, stopping, "Scorer epoch", self.checkpoints
        )
        if distributed.rank == 0:
            weights = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
            arrays.write_arrays(uri, arrays.add_prefix("model", weights) | arrays.add_prefix("ridge", vars(ridge)))
        return model_config, fit_result

    def load_scoring_function(
        self, uri: str, model_config: SentimentModelConfig, directory: str, device: torch.device
    ) -> Callable[[int], None]:
        stored, model = arrays.read_arrays(uri), SentimentModel(model_config)
        model.load_state_dict(
            {name: torch.from_numpy(each) for name, each in arrays.select_prefix("model", stored).items()}
        )
        return partial(
            self._score_shard, model.to(device).eval(), NgramRidge(**arrays.select_prefix("ridge", stored)), directory
        )

    def _score_shard(self, model: SentimentModel, ridge: NgramRidge, directory: str, shard_index: int) -> None:
        """Scores twice, with attention over the training reviews only and, for the refit, over all reviews."""
        shard, scores = self.dataset.read_shard(shard_index), {}
        for name, include_held_out in (("training", False), ("all", True)):
            row_indices, texts = self._read_texts(shard_index, shard, include_held_out)
            folds = assign_folds(shard.user_ids["hash"], self.config.sentiment.folds)[shard.rows.users[row_indices]]
            ridge_predictions = ridge.predict_out_of_fold(ngram_ridge.count_ngrams(texts.tokens, texts.offsets), folds)
            classes = self.dataset.scale.classes
            reviews = ReviewDataset(shard.rows[row_indices], texts, ridge_predictions, folds, classes)
            scores[name] = shard.rows.scores.copy()
            scores[name][row_indices] = predict_scores(model, reviews)
        arrays.write_arrays(get_shard_uri(directory, shard_index), scores)

    def _read_texts(
        self, shard_index: int, shard: RatingShard, include_held_out: bool
    ) -> tuple[np.ndarray, TokenizedTexts]:
        """The row indices of a shard's reviews, and their tokenized texts."""
        stored = arrays.read_arrays(get_shard_uri(self.tokens_directory, shard_index))
        indices = np.flatnonzero(shard.rows.get_training_mask(include_held_out)[stored["rows"]])
        return stored["rows"][indices], TokenizedTexts(**arrays.select_prefix("texts", stored)).take(indices)

    def _read_local_reviews(
        self, distributed: DistributedContext
    ) -> tuple[list[LocalRange], RatingColumns, TokenizedTexts, np.ndarray]:
        """The training reviews of a worker's users, and the fold of each."""
        local_ranges, row_chunks, texts, folds = [], [], [], []
        first_user = 0
        for shard_slice in get_shard_slices(self.dataset.shards, distributed.rank, distributed.world_size):
            shard = self.dataset.read_shard(shard_slice.shard)
            row_indices, shard_texts = self._read_texts(shard_slice.shard, shard, include_held_out=False)
            rows, users = shard.rows[row_indices], shard_slice.to_slice(shard.user_count)
            bounds, groups = np.searchsorted(rows.users, [users.start, users.stop]), compute_group_offsets(rows.users)
            local_ranges.append(LocalRange(shard_slice.shard, len(groups) - 1, slice(*np.searchsorted(groups, bounds))))
            local_rows = np.arange(*bounds)
            folds.append(assign_folds(shard.user_ids["hash"], self.config.sentiment.folds)[rows.users[local_rows]])
            texts.append(shard_texts.take(local_rows))
            row_chunks.append(rows[local_rows])
            row_chunks[-1].users[:] += first_user
            first_user += shard.user_count
        return (
            local_ranges,
            RatingColumns.concatenate(row_chunks),
            TokenizedTexts.concatenate(texts),
            np.concatenate(folds),
        )

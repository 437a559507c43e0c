"""A byte-pair encoding tokenizer that is trained on the reviews, so it supports any script."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from distrec.core.arrays import lengths_to_offsets

MAX_VOCAB_SIZE = 16_000
SAMPLE_CHARACTERS = 8_000_000
# An upper bound on the mean token length. Text beyond `max_tokens` times this would be truncated anyway.
CHARACTERS_PER_TOKEN = 8
BATCH_SIZE = 4096


def train_tokenizer(samples: Iterable[pa.Array], max_tokens: int) -> str:
    """Returns the tokenizer as JSON. Chinese is split by character, and other unspaced scripts by learned merges."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sample: list[str] = []
    remaining_characters = SAMPLE_CHARACTERS
    for texts in samples:
        texts = truncate_texts(texts, max_tokens)
        lengths = np.cumsum(pc.utf8_length(texts).to_numpy())
        sample += texts[: np.searchsorted(lengths, remaining_characters)].to_pylist()
        if (remaining_characters := remaining_characters - lengths.max(initial=0)) <= 0:
            break
    # Token 0 is padding.
    trainer = trainers.BpeTrainer(
        vocab_size=MAX_VOCAB_SIZE, min_frequency=3, special_tokens=["\0"], show_progress=False
    )
    tokenizer.train_from_iterator(sample, trainer)
    return tokenizer.to_str()


def get_vocab_size(tokenizer_json: str) -> int:
    return Tokenizer.from_str(tokenizer_json).get_vocab_size()


def encode_texts(tokenizer_json: str, texts: pa.Array, max_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The concatenated token ids of `texts`, and each text's offset."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.enable_truncation(max_tokens)
    tokens, lengths = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
    for start in range(0, len(texts), BATCH_SIZE):
        encodings = tokenizer.encode_batch_fast(
            truncate_texts(texts[start : start + BATCH_SIZE], max_tokens).to_pylist()
        )
        tokens.append(np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32))
        lengths.append(np.fromiter(map(len, encodings), np.int64))
    return np.concatenate(tokens), lengths_to_offsets(np.concatenate(lengths))


def truncate_texts(texts: pa.Array, max_tokens: int) -> pa.Array:
    return pc.utf8_slice_codeunits(texts, 0, max_tokens * CHARACTERS_PER_TOKEN)

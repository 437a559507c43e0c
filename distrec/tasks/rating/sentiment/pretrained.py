"""A frozen, pretrained Hugging Face text encoder. Axes: B texts, L tokens, D hidden dimensions."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from distrec.core.errors import InputError
from distrec.tasks.rating.sentiment.tokenizer import truncate_texts

BATCH_SIZE = 64


def get_encoder_fingerprint(name: str) -> list[object]:
    """The cache key's inputs: `name` and, for a local directory, each file's size and modification time."""
    if find_spec("transformers") is None:
        raise InputError(
            "sentiment.model needs the transformers package: pip install '.[pretrained]' in distrec's checkout"
        )
    files = sorted(Path(name).glob("*")) if os.path.isdir(name) else []
    return [name, *((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)]


class TokenBatch(NamedTuple):
    token_ids_BL: Tensor
    attention_mask_BL: Tensor

    def to(self, device: torch.device) -> TokenBatch:
        return TokenBatch(self.token_ids_BL.to(device), self.attention_mask_BL.to(device))


class PretrainedTextEncoder(nn.Module):
    def __init__(self, name: str, max_tokens: int, device: torch.device) -> None:
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"sentiment.model={name}: cannot load this encoder: {str(error).splitlines()[0]}"
            ) from None
        if self.tokenizer.pad_token is None or self.model.config.is_encoder_decoder:
            raise InputError(f"sentiment.model={name}: not a text encoder; try one such as distilbert-base-uncased")
        self.model.to(device).eval()
        self.hidden_size: int = self.model.config.hidden_size
        positions = getattr(self.model.config, "max_position_embeddings", max_tokens)
        self.max_tokens = min(max_tokens, self.tokenizer.model_max_length, positions)

    def forward(self, batch: TokenBatch) -> Tensor:
        """The mean of each text's last hidden states."""
        mask_BL = batch.attention_mask_BL
        hidden_BLD = self.model(input_ids=batch.token_ids_BL, attention_mask=mask_BL).last_hidden_state.float()
        return (hidden_BLD * mask_BL[..., None]).sum(1) / mask_BL.sum(1, keepdim=True)

    def collate_batch(self, texts: list[str]) -> TokenBatch:
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        return TokenBatch(inputs["input_ids"], inputs["attention_mask"])

    @torch.no_grad()
    def encode_texts(self, texts: pa.Array) -> np.ndarray:
        """One embedding per text. Texts are batched by length to minimize padding."""
        texts = truncate_texts(texts, self.max_tokens)
        order = np.argsort(pc.utf8_length(texts).to_numpy(), kind="stable")
        embeddings = np.empty((len(texts), self.hidden_size), np.float32)
        for start in range(0, len(texts), BATCH_SIZE):
            indices = order[start : start + BATCH_SIZE]
            batch = self.collate_batch(texts.take(indices).to_pylist())
            embeddings[indices] = self(batch.to(self.model.device)).cpu().numpy()
        return embeddings

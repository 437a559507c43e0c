"""The per-user data of a model artifact: lazily loaded shards, looked up by the hash of the user id."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.core import arrays
from distrec.data import ids


def get_user_shard_name(shard: int) -> str:
    return f"users/{shard:05}.safetensors"


class UserStore:
    """Each shard holds `user.bytes`, `user.offsets` and `user.hash` in hash order, beside the model's own arrays."""

    def __init__(self, artifact: ModelArtifact) -> None:
        self.artifact = artifact
        self.bucket_count: int = artifact.manifest["user_buckets"]
        self.shards = [shard for shard in range(self.bucket_count) if artifact.has_file(get_user_shard_name(shard))]
        self._loaded_shards: dict[int, arrays.NamedArrays] = {}

    def load_shard(self, shard: int) -> arrays.NamedArrays:
        if shard not in self._loaded_shards:
            self._loaded_shards[shard] = self.artifact.read_arrays(get_user_shard_name(shard))
        return self._loaded_shards[shard]

    def load_all_shards(self) -> None:
        """Memory-map every shard now, so that the model keeps working if its files are replaced or deleted."""
        for shard in self.shards:
            self._loaded_shards[shard] = self.artifact.read_arrays(get_user_shard_name(shard), spool=True)

    def evict_other_shards(self, shard: int) -> None:
        self._loaded_shards = {index: data for index, data in self._loaded_shards.items() if index == shard}

    def get_user_ids(self, shard: int) -> pa.Array:
        """The ids in `shard`, except those removed with `distrec forget`."""
        stored = self.load_shard(shard)
        return _decode_user_ids(stored).filter(
            ~np.isin(stored["user.hash"], self.artifact.forgotten_users.get_hashes())
        )

    def find_users(self, users: pa.Array) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each shard that has some of the users: its number, their positions in `users`, and their rows in it.

        An unknown "7.0" is looked up as "7", so a shard may be yielded twice.
        """
        hashes, forgotten = ids.hash_ids(users), self.artifact.forgotten_users.get_hashes()
        allowed = np.searchsorted(forgotten, hashes, "left") == np.searchsorted(forgotten, hashes, "right")
        is_unknown = allowed.copy()
        for shard in sorted(set((hashes % self.bucket_count).tolist()).intersection(self.shards)):
            query_indices = np.flatnonzero((hashes % self.bucket_count == shard) & allowed)
            stored = self.load_shard(shard)
            rows = ids.lookup_indices_by_hash(
                users.take(query_indices), hashes[query_indices], _decode_user_ids(stored), stored["user.hash"]
            )
            is_unknown[query_indices[rows >= 0]] = False
            yield shard, query_indices[rows >= 0], rows[rows >= 0]
        positions, integer_ids = ids.find_float_formatted(users, is_unknown)
        if len(positions):
            for shard, query_indices, rows in self.find_users(integer_ids):
                yield shard, positions[query_indices], rows


def _decode_user_ids(shard: arrays.NamedArrays) -> pa.Array:
    return ids.from_arrays(arrays.select_prefix("user", shard))

"""Prediction and recommendation with a saved rating model. Axes: B users, V items, K terms."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distrec.artifacts import model_artifact
from distrec.config.reading import ReaderConfig
from distrec.core import arrays, telemetry
from distrec.core.errors import InputError
from distrec.data import sources
from distrec.data.schema import columns as c
from distrec.data.sequences import UserSequences
from distrec.data.sources.split_reader import BAD_TIME, ITEMLESS, NO_ITEM, ROUNDED_ID
from distrec.inference.recommender import Recommender, RecommendRequest
from distrec.inference.top_k import TopKResult, select_allowed_top_k
from distrec.tasks.rating import terms
from distrec.tasks.rating.item_age import ItemAges
from distrec.tasks.rating.terms import USER, USER_DAY, UserDayIndex

WEIGHTS_FILE = "weights.safetensors"


class RatingRecommender(Recommender):
    """Recommendations, and predictions without a timestamp, use the time of the newest training rating."""

    def __init__(self, artifact: model_artifact.ModelArtifact, device: torch.device) -> None:
        super().__init__(artifact)
        weights = artifact.read_arrays(WEIGHTS_FILE)
        self.device = device
        self.terms = [(tuple(tables), row) for tables, row in self.manifest["terms"]]
        self.values = arrays.select_prefix("values", weights)
        self.ages = ItemAges.from_arrays(arrays.select_prefix("ages", weights))
        self.item_counts = weights["counts"]

    def predict_in_parts(self, pairs: sources.InputSource, settings: ReaderConfig | None = None) -> Iterator[pa.Table]:
        plan = sources.build_read_plan(pairs, settings or ReaderConfig(), (c.USER, c.ITEM), (c.TIME, c.RATING))
        row_count = cold_count = 0
        for file_split in plan.splits:
            for table in sources.read_split(plan, file_split):
                invalid_rows = table.filter(
                    pc.is_in(table[c.SKIPPED], pa.array([NO_ITEM, ITEMLESS, BAD_TIME, ROUNDED_ID]))
                )
                for invalid_row in invalid_rows[:1].to_pylist():
                    raise InputError(
                        f"{plan.format_location(invalid_row[c.FILE], invalid_row[c.ROW])}: "
                        f"the pair has {invalid_row[c.SKIPPED]}"
                    )
                table = self.predict_table(table.select(list(plan.columns)))
                row_count, cold_count = row_count + len(table), cold_count + pc.sum(table[c.COLD], min_count=0).as_py()
                yield table
        if cold_count:
            telemetry.log_message(
                f"{cold_count:,} of {row_count:,} pairs are cold: the model has no rating of their user or item"
            )

    def recommend_batch(self, request: RecommendRequest, rows: slice) -> TopKResult:
        """Ranks by predicted rating. A request's history has no ratings, so it only excludes items."""
        values_KB = self._load_users(request.users[rows])[0][USER][:, :-1]
        users_BK = torch.from_numpy(np.vstack([values_KB, np.ones((1, values_KB.shape[1]), np.float32)]).T)
        scores_BV = users_BK.to(self.device) @ self._items_KV
        penalties = request.options.novelty * np.log1p(self.item_counts[:-1], dtype=np.float32)
        scores_BV -= torch.from_numpy(penalties).to(self.device)
        best = select_allowed_top_k(scores_BV, request.windows[rows], request.k, request.options)
        # Clipping follows ranking; otherwise all items predicted above the scale's maximum would tie.
        scores = best.scores if request.options.novelty else np.clip(best.scores, *self.manifest["scale"])
        return TopKResult(best.items, np.where(best.scores > -np.inf, scores, -np.inf))

    def get_cold_mask(self, request: RecommendRequest) -> np.ndarray:
        """True for each user without a training rating, regardless of the request's history."""
        return ~self._load_users(request.users)[1][:-1]

    @cached_property
    def _items_KV(self) -> Tensor:
        """The item-side coefficient of each user value, and in the last row the user-independent terms."""
        items = np.arange(len(self.item_ids), dtype=np.int32)
        indices = terms.build_indices(items, items, self.ages.get_periods(items, np.array(self.ages.last_time)), items)
        items_KV = np.zeros((self.manifest["user_values"] + 1, len(items)), np.float32)
        for tables, row in self.terms:
            if USER_DAY not in tables:
                others = tuple(table for table in tables if table != USER)
                items_KV[row if USER in tables else -1] += terms.evaluate_terms([(others, row)], self.values, indices)
        return torch.from_numpy(items_KV).to(self.device)

    def predict_table(self, pairs: pa.Table) -> pa.Table:
        """`pairs` with the columns `prediction` and `cold`. It must have the reader's normalized schema."""
        encoded = pairs[c.USER].combine_chunks().dictionary_encode()
        users, items = encoded.indices.fill_null(-1).to_numpy(), self.lookup_item_indices(pairs[c.ITEM])
        user_values, known, days = self._load_users(encoded.dictionary)
        pair_times = (
            pairs[c.TIME] if c.TIME in pairs.column_names else pa.chunked_array([pa.nulls(len(pairs), pa.int64())])
        )
        times = pair_times.fill_null(self.ages.last_time).to_numpy()
        day_indices = np.where(pair_times.is_valid().to_numpy(), days.find_indices(users, times), -1)
        indices = terms.build_indices(users, items, self.ages.get_periods(items, times), day_indices)
        predictions = np.clip(
            terms.evaluate_terms(self.terms, self.values | user_values, indices), *self.manifest["scale"]
        )
        columns = dict(zip(pairs.column_names, pairs.columns, strict=True))
        if c.TIME in columns:
            columns[c.TIME] = pair_times.cast(pa.timestamp("ns", "UTC"))
        return pa.table(columns | {c.PREDICTION: predictions, c.COLD: ~known[users] | (self.item_counts[items] == 0)})

    def _load_users(self, users: pa.Array) -> tuple[terms.TableValues, np.ndarray, UserDayIndex]:
        """The values, known-user mask and day index of `users`. The last entry is for an unknown user."""
        values = np.zeros((len(users) + 1, self.manifest["user_values"]), np.float32)
        known = np.zeros(len(users) + 1, bool)
        day_chunks = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))]
        for shard, query_indices, rows in self.users.find_users(users):
            stored = self.users.load_shard(shard)
            values[query_indices], known[query_indices] = stored["values"][rows], stored["known"][rows]
            sequences = UserSequences.from_arrays(stored)
            events, user_indices = arrays.expand_ranges(sequences.offsets[rows], sequences.offsets[rows + 1])
            day_chunks.append((query_indices[user_indices], sequences.timestamps[events], stored["day_bias"][events]))
        user_indices, times, day_biases = map(np.concatenate, zip(*day_chunks, strict=True))
        days = UserDayIndex(user_indices, times)
        return {USER: values.T, USER_DAY: np.append(day_biases[days.first_rows], 0)[None]}, known, days

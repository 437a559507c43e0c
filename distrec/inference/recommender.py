"""The base class of loaded models: request validation, id mapping and result tables."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.artifacts.model_artifact import CATALOG_FILE, ModelArtifact
from distrec.config.reading import ReaderConfig
from distrec.core import telemetry
from distrec.core.errors import InputError
from distrec.data import catalog, ids, sources
from distrec.data.schema.columns import COLD, EVENT_TYPE, ITEM, RANK, SCORE, TIME, TITLE, USER
from distrec.data.schema.values import PADDING, normalize_label
from distrec.data.sequences import SequenceWindows, UserSequences
from distrec.inference.batching import get_batch_size, map_batches
from distrec.inference.top_k import RecommendOptions, TopKResult
from distrec.inference.user_store import UserStore

MAX_K = 10_000
USERS_PER_TABLE = 32_768
MIN_VECTORIZED_IDS = 100


@dataclass(frozen=True)
class RecommendRequest:
    """Users and their histories. A history sent without a user has a null id."""

    users: pa.Array
    windows: SequenceWindows
    k: int
    options: RecommendOptions
    explain: bool


class Recommender:
    """A loaded model. Each task subclasses it and implements `recommend_batch`."""

    def __init__(self, artifact: ModelArtifact) -> None:
        self.manifest = artifact.manifest
        self.version: str = artifact.version
        self.catalogue = artifact.read_table(CATALOG_FILE)
        self.item_ids = self.catalogue[ITEM].combine_chunks()
        self._item_hashes = ids.hash_ids(self.item_ids)
        self.batch_size = get_batch_size(len(self.item_ids))
        self.users = UserStore(artifact)
        available = catalog.get_availability(self.catalogue)
        self._available_mask = None if available.all() else available

    def recommend(
        self, users: Any = None, history: Sequence[Any] | None = None, k: int = 10, **options: Any
    ) -> pa.Table:
        """Each user's k best items, as `user_id, item_id, rank, score`.

        If `users` or `history` is given, a `cold` column marks the rows of users without any known event.

        Args:
            users: An id, a list of ids, or a table with a user column. With neither `users` nor `history`, all users.
            history: Item ids, or mappings with `item_id` and optionally `timestamp` and `event_type`. It is used
                alone, or appended to the stored history of the one user in `users`.
            k: The number of items per user.
            **options: The keyword arguments of `recommend_in_parts`.
        """
        return pa.concat_tables(self.recommend_in_parts(users, history, k, **options))

    def recommend_in_parts(
        self,
        users: Any = None,
        history: Sequence[Any] | None = None,
        k: int = 10,
        *,
        at: Any = None,
        exclude_seen: bool | None = None,
        available: Any = None,
        novelty: float = 0.0,
        explain: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield the result of `recommend` in tables of at most `USERS_PER_TABLE` users.

        Args:
            users: As in `recommend`.
            history: As in `recommend`.
            k: As in `recommend`.
            at: The time of the request: a datetime, ISO 8601 text or epoch seconds. By default a `history` is asked
                at its last time (this visit), and a stored user a day after the log's newest event (the next visit).
            exclude_seen: Whether to exclude the items of a user's history. None uses the model's setting.
            available: A list of ids, or a URI or table of items, that replaces the item file's availability.
            novelty: Subtracted from a score for each unit of the item's log-popularity.
            explain: Whether to add the `because_*` and `share_*` columns.
        """
        if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 1 <= k <= MAX_K:
            raise InputError(f"k={k}: expected a whole number from 1 to {MAX_K:,}")
        options = self.resolve_options(exclude_seen, self.resolve_availability(available), novelty)
        request_time = parse_request_time(at)
        all_users = users is None and history is None
        requested_users = pa.nulls(1, pa.string()) if users is None else _parse_user_ids(users)
        if history is not None and len(requested_users) != 1:
            raise InputError("a history continues the events of one user, so name one user or none")
        groups = [self.users.get_user_ids(shard) for shard in self.users.shards] if all_users else [requested_users]
        user_count, empty_count = sum(map(len, groups)), 0
        with telemetry.track_progress("Recommending", user_count) as advance:
            for group in groups:
                for start in range(0, max(1, len(group)), USERS_PER_TABLE):
                    batch_users = group[start : start + USERS_PER_TABLE].cast(pa.string())
                    request_times = np.full(len(batch_users), request_time)
                    windows = self.load_windows(batch_users, {} if history is None else {0: history}, request_times)
                    table = self._build_result_table(RecommendRequest(batch_users, windows, int(k), options, explain))
                    empty_count += len(batch_users) - pc.equal(table[RANK], 1).combine_chunks().true_count
                    yield table.drop_columns(COLD) if all_users else table
                    advance(len(batch_users))
        if empty_count:
            subject = "The list is" if user_count == 1 else f"{empty_count:,} of the lists are"
            telemetry.log_warning(f"{subject} empty: {_explain_empty_list(options, available is not None)}")

    def resolve_options(
        self, exclude_seen: bool | None, allowed: np.ndarray | None, novelty: float
    ) -> RecommendOptions:
        if not -10 <= novelty <= 10:
            raise InputError(f"novelty={novelty}: expected a number from -10 to 10")
        return RecommendOptions(
            self.manifest["exclude_seen"] if exclude_seen is None else exclude_seen, allowed, novelty
        )

    def lookup_item_indices(self, items: ids.IdArray) -> np.ndarray:
        """The catalog index of each item id, or -1 if it is unknown. An unknown "7.0" is looked up as "7"."""
        items = items.combine_chunks() if isinstance(items, pa.ChunkedArray) else items
        indices = ids.lookup_indices_by_hash(items, ids.hash_ids(items), self.item_ids, self._item_hashes)
        positions, integer_ids = ids.find_float_formatted(items, indices < 0)
        if len(positions):
            indices[positions] = self.lookup_item_indices(integer_ids)
        return indices.astype(np.int32)

    def get_cold_mask(self, request: RecommendRequest) -> np.ndarray:
        """Per user of `request`: whether the model has no event of theirs."""
        return request.windows.lengths == 0

    def history(self, user: Any) -> pa.Table:
        """The items of a user's stored events, oldest first."""
        return pa.table({ITEM: self.item_ids.take(self.load_sequences(to_id_array([user])).item_ids)})

    def with_titles(self, table: pa.Table) -> pa.Table:
        """Add each row's `title`, if the items have any."""
        if TITLE not in self.catalogue.column_names:
            return table
        return table.append_column(TITLE, self.catalogue[TITLE].take(self.lookup_item_indices(table[ITEM])))

    def predict(self, pairs: sources.InputSource, settings: ReaderConfig | None = None) -> pa.Table:
        """The pairs in their order, with `prediction`, and `cold` where the user or the item had no rating."""
        return pa.concat_tables(self.predict_in_parts(pairs, settings))

    def predict_in_parts(self, pairs: sources.InputSource, settings: ReaderConfig | None = None) -> Iterator[pa.Table]:
        """Yield the result of `predict` in one table per input batch."""
        raise InputError(f"{self.manifest['model']} recommends next items and predicts no ratings; use `recommend`")

    def recommend_batch(self, request: RecommendRequest, rows: slice) -> TopKResult:
        """The top-k items for `rows` of `request`."""
        raise NotImplementedError

    def explain_batch(self, request: RecommendRequest, rows: slice, result: TopKResult) -> dict[str, pa.Array]:
        """Explanation columns, with one entry per element of `result.items`."""
        raise InputError(f"{self.manifest['model']} cannot explain its lists; mabsrec can")

    def load_windows(
        self, users: pa.Array, histories: Mapping[int, Sequence[Any]], request_times: np.ndarray
    ) -> SequenceWindows:
        """The model input of one request per user.

        Args:
            users: The user ids, which are null for anonymous requests.
            histories: The history entries that continue a stored sequence, by index into `users`.
            request_times: The time of each request in nanoseconds, or 0 for the default.
        """
        sequences, has_history = self.load_sequences(users), np.zeros(len(users), bool)
        if histories:
            chunks = [sequences.select_users(np.array([row])) for row in range(len(users))]
            for row, history in histories.items():
                stored = chunks[row]
                chunks[row] = self.append_events(stored, self.parse_history(history), int(request_times[row]))
                has_history[row] = len(chunks[row].item_ids) > len(stored.item_ids)
            sequences = UserSequences.concatenate(chunks)
        return self.build_windows(sequences, request_times, has_history)

    def build_windows(
        self, sequences: UserSequences, request_times: np.ndarray, has_history: np.ndarray
    ) -> SequenceWindows:
        """One window per user of `sequences`. `has_history` marks those whose last event came with the request."""
        if request_times.any():
            raise InputError(f"at: {self.manifest['model']} does not use the time of a request; next-item models do")
        return sequences.to_windows()

    def append_events(self, stored: UserSequences, events: pa.Table, request_time: int) -> UserSequences:
        """One user's stored history, followed by events whose items are all in the catalog."""
        times = events[TIME].to_numpy()
        items = self.lookup_item_indices(events[ITEM])
        added = UserSequences(np.array([0, len(items)]), items, times, np.zeros(len(items), np.uint8))
        joined = UserSequences.concatenate([stored, added])
        return replace(joined, offsets=joined.offsets[[0, -1]])

    def _build_result_table(self, request: RecommendRequest) -> pa.Table:
        list_length = min(request.k, len(self.item_ids))
        items, scores = (
            np.empty((len(request.users), list_length), np.int64),
            np.empty((len(request.users), list_length), "f4"),
        )
        explanations = []
        # Explanations score all items, also when retrieval uses an index.
        size = get_batch_size(len(self.item_ids)) if request.explain else self.batch_size
        for rows, result in map_batches(partial(self.recommend_batch, request), len(request.users), size):
            items[rows], scores[rows] = result.items, result.scores
            if request.explain:
                explanations.append(pa.table(self.explain_batch(request, rows, result)))
        is_valid = scores > -np.inf
        user_indices, ranks = np.nonzero(is_valid)
        columns = {
            USER: request.users.take(user_indices),
            ITEM: self.item_ids.take(items[is_valid]),
            RANK: ranks + 1,
            SCORE: scores[is_valid],
            COLD: self.get_cold_mask(request)[user_indices],
        }
        if explanations:
            table = pa.concat_tables(explanations).filter(is_valid.ravel())
            columns |= dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(columns)

    def load_sequences(self, users: pa.Array) -> UserSequences:
        """Each user's stored history, which is empty for an unknown one."""
        found = [UserSequences.create_empty()]
        source = np.zeros(len(users), np.int64)
        for shard, query_indices, rows in self.users.find_users(users):
            source[query_indices] = sum(map(len, found)) + np.arange(len(query_indices))
            found.append(UserSequences.from_arrays(self.users.load_shard(shard)).select_users(rows))
        return UserSequences.concatenate(found).select_users(source)

    def parse_history(self, history: Sequence[Any]) -> pa.Table:
        """The entries whose item is in the catalog, in the order given."""
        values: Sequence[Any] = [history] if isinstance(history, str | int) else history
        entries = [dict(entry) if isinstance(entry, Mapping) else {ITEM: entry} for entry in values]
        for number, entry in enumerate(entries, 1):
            if entry.get(ITEM) is None or entry.keys() - {ITEM, TIME, EVENT_TYPE}:
                raise InputError(f"history entry {number}: expected an item id, or {ITEM} with {TIME} and {EVENT_TYPE}")
        types = [
            None if entry.get(EVENT_TYPE) is None else normalize_label(str(entry[EVENT_TYPE]).strip())
            for entry in entries
        ]
        table = pa.table(
            {ITEM: to_id_array(entry[ITEM] for entry in entries), EVENT_TYPE: pa.array(types, pa.string())},
        )
        table = table.append_column(TIME, parse_timestamps([entry.get(TIME) for entry in entries]).fill_null(0))
        known = self.lookup_item_indices(table[ITEM]) >= 0
        if unknown := table[ITEM].filter(~known).to_pylist():
            telemetry.log_message(
                f"Left out {len(unknown):,} history items that the model does not know, such as {unknown[0]!r}"
            )
        return table.filter(known)

    def resolve_availability(self, available: Any = None) -> np.ndarray | None:
        """The mask of recommendable items, from `available` or else the item file. None allows all."""
        if available is None:
            return self._available_mask
        if isinstance(available, list | tuple | set | frozenset):
            table = pa.table({ITEM: to_id_array(available)})
        else:
            table = sources.read_items(available, ReaderConfig())
        rows = self.lookup_item_indices(table[ITEM])
        if len(rows) and (rows < 0).all():
            name = os.fspath(available) if isinstance(available, str | os.PathLike) else "available"
            raise InputError(
                f"{name}: none of its items is in the model: it has ids such as {table[ITEM][0].as_py()!r}, "
                f"and the model such as {self.item_ids[0].as_py()!r}"
            )
        allowed = np.zeros(len(self.item_ids), bool)
        allowed[rows[(rows >= 0) & catalog.get_availability(table)]] = True
        return allowed


def _explain_empty_list(options: RecommendOptions, has_available_argument: bool) -> str:
    if options.available is not None and not options.available.any():
        return f"no item is available according to {'`available`' if has_available_argument else 'the item file'}"
    items = "item" if options.available is None else f"one of the {options.available.sum():,} available items"
    if options.exclude_seen:
        return f"every {items} is in the user's history, and exclude_seen is on"
    return f"every {items} is in the user's open order, or was returned or removed by the user"


def _parse_user_ids(users: Any) -> pa.Array:
    if hasattr(users, "columns"):
        return sources.read_users(users, ReaderConfig())
    if isinstance(users, pa.Array | pa.ChunkedArray):
        users = users.to_pylist()
    return pc.unique(to_id_array([users] if isinstance(users, str) or not isinstance(users, Iterable) else users))


def parse_request_time(at: Any) -> int:
    """The value of `at` in nanoseconds, or 0 for None."""
    return 0 if at is None else parse_timestamps([at])[0].as_py()


def parse_timestamps(values: Sequence[Any]) -> pa.Array:
    """Parse timestamps in any format that the reader accepts, to nanoseconds. None stays null."""
    texts = pa.array([None if each is None else str(each) for each in values], pa.string())
    if texts.null_count == len(texts):
        return pa.nulls(len(texts), pa.int64())
    times = sources.read_all(sources.build_read_plan(pa.table({TIME: texts}), ReaderConfig(), (TIME,)))[
        TIME
    ].combine_chunks()
    if invalid := texts.filter(times.is_null()).drop_null().to_pylist():
        raise InputError(f"the timestamp {invalid[0][:60]!r} cannot be read; give ISO 8601 or epoch seconds")
    return times


def to_id_array(values: Iterable[Any]) -> pa.Array:
    values = list(values)
    # A long list of one type is converted by Arrow. Any value that needs more than trimming takes the general path.
    if len(values) >= MIN_VECTORIZED_IDS and set(map(type, values)) in ({str}, {int}):
        with suppress(OverflowError, UnicodeError):
            trimmed = pc.utf8_trim(pa.array(values).cast(pa.string()), PADDING)
            if pc.min(pc.binary_length(trimmed)).as_py():
                return trimmed
    return pa.array([sources.to_id(value) for value in values], pa.string())

"""Handle a batch of requests with one model."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import itemgetter
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.errors import InputError
from distrec.data import sources
from distrec.data.schema.columns import CATEGORIES, COLD, ITEM, PREDICTION, TIME, USER
from distrec.data.schema.values import parse_labels
from distrec.inference.batching import split_batches
from distrec.inference.recommender import (
    Recommender,
    RecommendRequest,
    parse_request_time,
    parse_timestamps,
    to_id_array,
)
from distrec.serving.messages import PredictRequestBody, RecommendRequestBody, RequestBody

HandlerResult = dict[str, Any] | InputError
# A computation that yields wherever other requests may run in between.
type Steps[Result] = Generator[None, None, Result]

PAIRS_PER_STEP = 1024
_EMPTY_FILTER_REASONS = {
    "availability": "no item is available",
    "allow": "allow has no item that the model knows",
    "categories": "no item is in any of the requested categories",
    "deny": "deny has every item",
}


@runtime_checkable
class SupportsPrediction(Protocol):
    """A recommender that predicts ratings."""

    def predict_table(self, pairs: pa.Table, /) -> pa.Table: ...


@dataclass(frozen=True)
class ModelHandler:
    model: Recommender
    # Boolean mask of the items that may be recommended. None allows all items.
    available: np.ndarray | None

    def handle_batch(self, bodies: Sequence[RequestBody]) -> Steps[list[HandlerResult]]:
        """Return one result per body. All `bodies` must have the same batch key.

        An invalid request gets its `InputError` and does not affect the others.
        """
        try:
            if isinstance(bodies[0], PredictRequestBody):
                results = [(yield from self._predict_ratings(bodies[0]))]
            else:
                results = yield from self._recommend_items(cast(Sequence[RecommendRequestBody], bodies))
        except InputError as error:
            if len(bodies) == 1:
                return [error]
            middle = len(bodies) // 2
            return (yield from self.handle_batch(bodies[:middle])) + (yield from self.handle_batch(bodies[middle:]))
        return [result | {"model_version": self.model.version} for result in results]

    def _recommend_items(self, bodies: Sequence[RecommendRequestBody]) -> Steps[list[dict[str, Any]]]:
        model, first = self.model, bodies[0]
        users = pa.array(
            [None if each.user_id is None else sources.to_id(each.user_id) for each in bodies], pa.string()
        )
        histories = {row: body.history for row, body in enumerate(bodies) if body.history}
        windows = model.load_windows(users, histories, np.array([parse_request_time(body.at) for body in bodies]))
        if histories:
            yield
        masks = yield from self._build_filter_masks(first)
        allowed = reduce(np.logical_and, masks.values()) if masks else None
        options = model.resolve_options(first.exclude_seen, allowed, first.novelty)
        request = RecommendRequest(users, windows, max(each.k for each in bodies), options, explain=False)
        recommendations = []
        for rows in split_batches(len(bodies), model.batch_size):
            top_k = model.recommend_batch(request, rows)
            for body, items, scores in zip(bodies[rows], top_k.items, top_k.scores, strict=True):
                count = min(body.k, int((scores > -np.inf).sum()))
                pairs = zip(model.item_ids.take(items[:count]).to_pylist(), scores[:count].tolist(), strict=True)
                recommendations.append([{ITEM: item, "score": score} for item, score in pairs])
        return [
            {"items": items, COLD: cold} | ({} if items else {"reason": _explain_empty_list(masks)})
            for items, cold in zip(recommendations, model.get_cold_mask(request).tolist(), strict=True)
        ]

    def _build_filter_masks(self, body: RecommendRequestBody) -> Steps[dict[str, np.ndarray]]:
        """Return the mask of the items that pass each filter, by the filter's name."""
        masks = {} if self.available is None else {"availability": self.available}
        if body.allow is not None:
            masks["allow"] = self._build_item_mask(self.model.lookup_item_indices(to_id_array(body.allow)))
            yield
        if body.categories is not None:
            labels, item_indices = self._category_labels
            is_requested = pc.is_in(labels.dictionary, parse_labels(pa.array(body.categories, pa.string())))
            masks["categories"] = self._build_item_mask(
                item_indices.filter(is_requested.take(labels.indices)).to_numpy()
            )
            yield
        if body.deny:
            masks["deny"] = ~self._build_item_mask(self.model.lookup_item_indices(to_id_array(body.deny)))
            yield
        return masks

    @cached_property
    def _category_labels(self) -> tuple[pa.DictionaryArray, pa.Array]:
        """The normalized categories of all items, and the item index of each."""
        if CATEGORIES not in self.model.catalogue.column_names:
            raise InputError("categories: the model's items have none")
        category_lists = self.model.catalogue[CATEGORIES].combine_chunks()
        labels = parse_labels(pc.list_flatten(category_lists))
        return labels.dictionary_encode(), pc.list_parent_indices(category_lists)

    def _build_item_mask(self, item_indices: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(self.model.item_ids), bool)
        mask[item_indices[item_indices >= 0]] = True
        return mask

    def _predict_ratings(self, body: PredictRequestBody) -> Steps[dict[str, Any]]:
        if not isinstance(self.model, SupportsPrediction):
            raise InputError(f"{self.model.manifest['model']} predicts no ratings; use /v1/recommend")
        pairs = {name: to_id_array(map(itemgetter(name), body.pairs)) for name in (USER, ITEM)}
        yield
        table = pa.table(pairs | {TIME: parse_timestamps([pair.get(TIME) for pair in body.pairs])})
        predictions = []
        for rows in split_batches(len(table), PAIRS_PER_STEP):
            yield
            predictions += self.model.predict_table(table[rows]).select([USER, ITEM, PREDICTION, COLD]).to_pylist()
        return {"predictions": predictions}


def _explain_empty_list(masks: dict[str, np.ndarray]) -> str:
    for name, mask in masks.items():
        if not mask.any():
            return _EMPTY_FILTER_REASONS[name]
    if masks and not reduce(np.logical_and, masks.values()).any():
        return f"no item passes all of these filters: {', '.join(masks)}"
    return f"the user's history excludes every item{' that passes the filters' if masks else ''}; see exclude_seen"

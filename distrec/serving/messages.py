"""The schemas of request and response bodies."""

from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    model_validator,
    with_config,
)

MAX_BODY_BYTES = 1_000_000
MAX_K = 1000
MAX_HISTORY_LENGTH = 5000
MAX_LIST_LENGTH = 20_000

BoundedString = Annotated[StrictStr, Field(max_length=4096)]
# A number is normalized as in a file: 7, 7.0 and "7" are the same id.
JsonId = BoundedString | StrictInt | StrictFloat
JsonTimestamp = BoundedString | StrictInt | float

_STRICT_CONFIG = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
_LIST_LIMITS = Field(max_length=MAX_LIST_LENGTH, fail_fast=True)


# The elements of long lists are dictionaries, which validate several times faster than models.
@with_config(_STRICT_CONFIG)
class HistoryEventBody(TypedDict):
    item_id: JsonId
    timestamp: NotRequired[JsonTimestamp | None]
    event_type: NotRequired[BoundedString | None]


HistoryEntry = Annotated[HistoryEventBody | JsonId, Field(union_mode="left_to_right")]


class RecommendRequestBody(BaseModel):
    """With neither `user_id` nor `history`, the response has the currently popular items."""

    model_config = _STRICT_CONFIG

    user_id: JsonId | None = None
    history: Annotated[tuple[HistoryEntry, ...], Field(max_length=MAX_HISTORY_LENGTH, fail_fast=True)] | None = None
    """Oldest first. With `user_id`, it continues the stored history."""
    at: JsonTimestamp | None = None
    """The time of the request. By default a `history` is asked as this visit, and a stored user as the next one."""
    k: StrictInt = Field(10, ge=1, le=MAX_K)
    allow: Annotated[tuple[JsonId, ...], _LIST_LIMITS] | None = None
    """Recommend only these items."""
    deny: Annotated[tuple[JsonId, ...], _LIST_LIMITS] = ()
    """Exclude these items."""
    categories: Annotated[tuple[BoundedString, ...], _LIST_LIMITS] | None = None
    """Recommend only items in one of these categories."""
    exclude_seen: StrictBool | None = None
    """Overrides the model's `exclude_seen` setting."""
    novelty: float = Field(0, ge=-10, le=10)
    """Above 0, favors less popular items."""

    @property
    def batch_key(self) -> object:
        """Requests with equal keys can share a forward pass."""
        return self.allow, self.deny, self.categories, self.exclude_seen, self.novelty

    @property
    def cost(self) -> int:
        """An estimate of the work, in history entries. An id in a filter costs about a tenth of one."""
        filter_length = len(self.allow or ()) + len(self.deny) + len(self.categories or ())
        return self.k + len(self.history or ()) + filter_length // 10


class ScoredItemBody(BaseModel):
    item_id: str
    score: float


class RecommendResponseBody(BaseModel):
    items: list[ScoredItemBody]
    model_version: str
    cold: bool = Field(description="The request has no known user or item, so the list is not personalized.")
    reason: str | None = Field(None, description="Why `items` is empty. Absent otherwise.")


@with_config(_STRICT_CONFIG)
class UserItemPairBody(TypedDict):
    user_id: JsonId
    item_id: JsonId
    timestamp: NotRequired[JsonTimestamp | None]


class PredictRequestBody(BaseModel):
    """A single pair is also accepted as the whole body."""

    model_config = _STRICT_CONFIG

    pairs: Annotated[tuple[UserItemPairBody, ...], Field(min_length=1), _LIST_LIMITS]

    @model_validator(mode="before")
    @classmethod
    def _wrap_single_pair(cls, body: Any) -> Any:
        return {"pairs": [body]} if isinstance(body, dict) and "user_id" in body else body

    @property
    def batch_key(self) -> object:
        """Equal to no other request's key."""
        return object()

    @property
    def cost(self) -> int:
        return len(self.pairs)


RequestBody = RecommendRequestBody | PredictRequestBody


class PredictionBody(BaseModel):
    user_id: str
    item_id: str
    prediction: float
    cold: bool = Field(description="The model has no rating of the user, or none of the item.")


class PredictResponseBody(BaseModel):
    predictions: list[PredictionBody]
    model_version: str

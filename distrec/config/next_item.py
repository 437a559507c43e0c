"""Settings of the next-item models."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from distrec.config.base import ConfigSection


def _split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


NameList = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, le=0.95)]


class EventTypesConfig(ConfigSection):
    """What the events mean. In the names of types, letter case does not matter."""

    targets: NameList = ()
    """The types that are predicted and scored. By default all but impressions and negative types."""
    ignore: NameList = ()
    """The types that are dropped, in addition to impressions."""
    negative: NameList = ()
    """The types that count against an item, in addition to returns, refunds, cancellations and removals."""
    lead_hours: float | None = Field(None, ge=0, le=1e6)
    """If set, input-only events on a target's item directly before it, or this soon before it, are dropped."""
    orders: Literal["auto"] | bool = "auto"
    """Group lines into orders, by `order_id` or else by equal times. `auto` uses times only in a log of baskets."""
    heavy_users: Literal["auto", "cap", "exclude"] = "auto"
    """How a user with far more events than the others is trained on. `auto` caps customers and excludes crawlers."""


class NetworkConfig(ConfigSection):
    """The network's shape."""

    width: int = Field(128, ge=4, le=4096)
    """The embedding dimension."""
    blocks: int = Field(1, ge=1, le=48)
    """Transformer blocks."""
    heads: int = Field(1, ge=1)
    """Attention heads."""
    dropout: DropoutRate = 0.5
    """Dropout on inputs, attention and block outputs."""
    window: int = Field(50, ge=1, le=1024)
    """The maximum number of events that the network reads at once."""
    causal: bool = True
    """Items take their view on arrival and attend backwards, so that one pass trains every prefix."""
    views: Literal["all", "bias", "whole"] = "all"
    """`bias` is the three bias views, `whole` the undivided history, `all` both."""
    fusion: Literal["gates", "mean"] = "gates"
    """How the views' vectors are joined."""
    popular_share: Fraction = 0.5
    """The fraction of a history that counts as popular."""
    personal_share: Fraction = 0.5
    """The fraction of a history that counts as personal."""
    time: bool = True
    """Read the gaps between events, and the time from the last event to the request."""
    categories: bool = True
    """Add the mean vector of an item's categories and brand to its own."""
    titles: bool = True
    """Add the vectors of the words of an item's title to its own."""
    cosine: float = Field(12, ge=0, le=60)
    """Scores are cosines times this. At 0 they are dot products."""
    decay: Fraction = 0.25
    """The fraction by which item vectors shrink in an epoch, so that an item with few events stays near its labels."""
    samples: int = Field(1536, ge=0)
    """Negative items sampled per step, in addition to the batch's labels. At 0, or in a small catalog, all items."""
    sparse: Literal["auto"] | bool = "auto"
    """Read, update and exchange only the item rows that a step uses. `auto` does so from 40,000 items."""
    index: Literal["auto"] | bool = "auto"
    """Find the best items through an approximate index. `auto` does so from 200,000 items, if that is quicker."""
    ahead: Fraction = 0.7
    """In a long history, the two targets after the next count as labels too, each weighted by this factor."""

    @model_validator(mode="after")
    def _check_heads_divide_width(self) -> NetworkConfig:
        if self.width % self.heads:
            raise ValueError(f"network.heads={self.heads} must divide network.width={self.width}")
        return self


class GraphConfig(ConfigSection):
    """The item graph of each view."""

    kind: Literal["neighbours", "propagate", "none"] = "neighbours"
    """`neighbours` adds to each event the items near it in other histories. `propagate` smooths the item table."""
    reach: int = Field(20, ge=1, le=100)
    """Items up to this many steps apart are linked."""
    kept: int = Field(100, ge=1)
    """The maximum number of edges stored per item and view."""
    edges: int = Field(64_000_000, ge=1)
    """The maximum number of edges in total. Where this lowers `kept`, `reach` falls to a quarter of that."""
    neighbours: int = Field(32, ge=1)
    """The maximum number of edges read per event, for `neighbours`."""
    layers: int = Field(2, ge=1, le=16)
    """Rounds of smoothing, for `propagate`."""
    keep_own: bool = False
    """Whether the unsmoothed table joins the mean of the rounds, for `propagate`."""
    dropout: DropoutRate = 0.0
    """The fraction of edges dropped in each training step."""


class EaseConfig(ConfigSection):
    """EASE, which is a baseline and gives the ranker candidates and features."""

    items: int = Field(4096, ge=1, le=30_000)
    """The most popular items that it models. Its weights take twice the square of this in bytes."""
    penalty: float = Field(300, gt=0)
    """The weight of its L2 penalty."""


class RerankerConfig(ConfigSection):
    """The ranker that reorders the network's candidates."""

    candidates: int = Field(150, ge=20, le=5000)
    """Items rescored per request. Where seen items are recommended, up to as many are added for the user's own."""
    rows: int = Field(40_000, ge=100)
    """The maximum number of validation targets that the ranker is fitted on. A large catalog lowers it."""
    novelty: Literal["auto"] | Annotated[float, Field(ge=0, le=10)] = "auto"
    """Subtracted from a score for each unit of the item's log-popularity. `auto` is 0.2 where seen items are
    excluded, else 0. `recommend --novelty` adds to it."""

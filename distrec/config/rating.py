"""Settings of the rating models."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from distrec.config.base import ConfigSection


def _parse_bounds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    number = r"(-?\d+(?:\.\d+)?)"
    if match := re.fullmatch(rf"\s*{number}\s*(?:,|-|:|\.\.|to)\s*{number}\s*", value):
        return match.groups()
    raise ValueError("expected the lowest and the highest rating, as in 1,5")


def _check_bounds_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("the lowest rating comes first, as in 1,5")
    return bounds


def _build_keyword_or_range_validator(*keywords: str, low: float, high: float) -> WrapValidator:
    """Accept a number from `low` to `high`, or one of `keywords`. YAML 1.1 parses an unquoted `off` as false."""

    def validate_value(value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        try:
            value = parse("off" if value is False else value)
        except ValueError:
            value = None
        if value is None or (value not in keywords and not low <= value <= high):
            raise ValueError(f"expected {', '.join(keywords)} or a number from {low:g} to {high:g}")
        return value

    return WrapValidator(validate_value)


ScaleBounds = Annotated[tuple[float, float], BeforeValidator(_parse_bounds), AfterValidator(_check_bounds_order)]
TunableValue = Literal["auto", "off"] | float


class RatingScaleConfig(ConfigSection):
    """What the values of `rating` mean."""

    scale: ScaleBounds | None = None
    """The lowest and the highest rating, as in `1,5`. A 0 or -1 outside it means no rating. By default inferred."""


class SentimentConfig(ConfigSection):
    """SCS, which scores reviews."""

    use: bool = True
    """Score the reviews, where the events have text."""
    model: str | None = None
    """A pretrained Hugging Face encoder, by name or directory, instead of the word embeddings and the convolution."""
    folds: int = Field(5, ge=3, le=10)
    """Folds of users. Each is scored by a network that was trained on the others."""
    width: int = Field(16, ge=2, le=1024)
    """The size of a word's vector, and the number of filters."""
    dropout: float = Field(0.5, ge=0, le=0.95)
    """Dropout on a review's vector."""
    tokens: int = Field(384, ge=8, le=8192)
    """The maximum number of tokens read of a review."""
    epochs: int = Field(20, ge=1)
    """The maximum number of passes over the reviews. `epochs` limits them too."""


class CombinationConfig(ConfigSection):
    """How a rating and its review's score become a training target. `auto` is chosen on validation."""

    fill: Annotated[TunableValue, _build_keyword_or_range_validator("auto", "off", low=0, high=1)] = "auto"
    """The weight of a row that has a review and no rating."""
    epsilon: Annotated[TunableValue, _build_keyword_or_range_validator("auto", "off", low=0, high=1)] = "auto"
    """The score's weight in the target, where it agrees with the rating."""
    mu: Annotated[TunableValue, _build_keyword_or_range_validator("auto", "off", low=1e-6, high=1e6)] = "auto"
    """A review whose score is this far from its rating is dropped."""
    iota: Annotated[TunableValue, _build_keyword_or_range_validator("auto", "off", low=1e-6, high=1)] = "auto"
    """A user is dropped with this fraction of their reviews."""
    least_reviews: int = Field(3, ge=1)
    """A user with fewer rated reviews is never dropped."""


class PropensityConfig(ConfigSection):
    """The weights that correct for which ratings are observed."""

    kind: Literal["dynamic", "static", "none"] = "dynamic"
    """`dynamic` estimates p(u,i,t) and `static` p(u,i). A `propensity` column or a sample overrides them."""
    sample: str | None = None
    """The URI of ratings of randomly shown items. Propensities then follow from the rating, by naive Bayes."""
    strength: Annotated[Literal["auto"] | float, _build_keyword_or_range_validator("auto", low=0, high=1)] = "auto"
    """A weight is 1/p to this power. `auto` is chosen on validation."""
    robust: bool = True
    """Under the unbiased measure, correct the fit by its residuals with the full weights 1/p: doubly robust."""
    clip: float = Field(30, ge=1)
    """The largest weight, as a multiple of the mean."""
    measure: Literal["auto", "logged", "unbiased"] = "auto"
    """What validation minimises: the error on logged ratings, or that weighted by 1/p, which stands for all pairs.
    `auto` is `unbiased` where propensities are supplied or sampled, or `strength` is set above 0."""


class PredictorConfig(ConfigSection):
    """TDR, which predicts ratings."""

    kind: Literal["factors", "tensor", "mean"] = "factors"
    """`factors` is biases and `p·q`, `tensor` is `sum(p * q * a_t)`, `mean` the item's mean."""
    rank: int = Field(16, ge=0, le=512)
    """The maximum number of factors. Those that the data do not support are pruned."""
    age: bool = True
    """Add a term for the period of the item's age."""
    drift: bool = True
    """Add a bias for each item in each period of its age, and for each user on each day."""
    implicit: bool = True
    """Shrink biases and factors towards what who-rated-what predicts of them, rather than towards 0."""
    regularisation: Annotated[
        Literal["auto"] | float, _build_keyword_or_range_validator("auto", low=1e-3, high=1e3)
    ] = "auto"
    """Multiplies the L2 penalties that the training ratings suggest. `auto` is chosen on validation."""

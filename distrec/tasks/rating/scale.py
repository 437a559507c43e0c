"""The rating scale, inferred from the observed ratings unless they are ambiguous."""

from dataclasses import dataclass

import numpy as np

from distrec.core.errors import InputError

# Values that exports commonly use for a missing rating.
PLACEHOLDERS = (0.0, -1.0)
# A scale with more values than this is continuous.
MAX_CLASSES = 21
CONTINUOUS_CLASSES = 11


@dataclass(frozen=True)
class RatingScale:
    low: float
    high: float
    # The sentiment model's classes, ascending.
    classes: list[float]

    @classmethod
    def from_values(cls, values: np.ndarray, declared_scale: tuple[float, float] | None) -> RatingScale:
        values = np.unique(values)
        low, high = declared_scale or (values[0], values[-1])
        classes = values if len(values) <= MAX_CLASSES else np.linspace(low, high, CONTINUOUS_CLASSES)
        return cls(float(low), float(high), classes.tolist())

    @property
    def span(self) -> float:
        return self.high - self.low or 1.0

    def find_nearest_classes(self, ratings: np.ndarray) -> np.ndarray:
        """The index in `classes` of the class nearest to each rating."""
        classes = np.array(self.classes)
        return np.searchsorted((classes[1:] + classes[:-1]) / 2, ratings)


def is_out_of_range(ratings: np.ndarray, declared_scale: tuple[float, float] | None) -> np.ndarray:
    low, high = declared_scale or (-np.inf, np.inf)
    return (ratings < low) | (ratings > high)


def mask_placeholders(ratings: np.ndarray, declared_scale: tuple[float, float] | None) -> np.ndarray:
    return np.where(is_out_of_range(ratings, declared_scale) & np.isin(ratings, PLACEHOLDERS), np.nan, ratings)


def get_representative_values(ratings: np.ndarray) -> np.ndarray:
    """Distinct values that determine the scale: all of a discrete scale, or the extremes of a continuous one."""
    values = np.unique(ratings[~np.isnan(ratings)])
    return values if len(values) <= 2 * MAX_CLASSES else np.r_[values[:MAX_CLASSES], values[-MAX_CLASSES:]]


def check_values(locations: dict[float, str], declared_scale: tuple[float, float] | None) -> None:
    """Raise `InputError` for a rating outside `declared_scale` or, without one, that makes the scale ambiguous.

    `locations` maps each representative rating to the file and row of its first occurrence.
    """
    values = np.array(sorted(locations))
    if declared_scale:
        for value in values[is_out_of_range(mask_placeholders(values, declared_scale), declared_scale)]:
            raise InputError(
                f"{locations[value]}: the rating {value:g} is outside "
                f"rating.scale={declared_scale[0]:g},{declared_scale[1]:g}"
            )
        return
    regular_values = values[~np.isin(values, PLACEHOLDERS)]
    if 2 <= len(regular_values) < len(values) and regular_values[0] > 0:
        raise InputError(
            f"{locations[values[0]]}: the rating {values[0]:g} could be the lowest rating, or mean that there is none. "
            f"If it is a rating, --set rating.scale={values[0]:g},{values[-1]:g}; "
            f"if not, --set rating.scale={regular_values[0]:g},{regular_values[-1]:g}"
        )
    if len(values) > 3:
        for outlier, rest in ((values[-1], values[:-1]), (values[0], values[1:])):
            if np.abs(rest - outlier).min() > np.ptp(rest):
                raise InputError(
                    f"{locations[outlier]}: the rating {outlier:g} is far from all others, "
                    f"which range from {rest[0]:g} to {rest[-1]:g}. Correct it, or if it is a rating, "
                    f"--set rating.scale={values[0]:g},{values[-1]:g}"
                )

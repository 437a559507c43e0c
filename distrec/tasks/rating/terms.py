"""A rating predictor as a sum of terms. A term is a product of parameters indexed by user, item or period."""

import math
from collections.abc import Mapping

import numpy as np

from distrec.config.rating import PredictorConfig
from distrec.data.schema.columns import DAY
from distrec.tasks.rating.item_age import AGE_PERIOD_COUNT

# The parameter tables. Index -1 of each is for an unknown id.
ALL, USER, ITEM, AGE, ITEM_AGE, USER_DAY = "all", "user", "item", "age", "item_age", "user_day"
# The tables that are sharded across workers by user.
USER_TABLES = (USER, USER_DAY)

# The tables whose values are multiplied, and the row that is read from each.
Term = tuple[tuple[str, ...], int]
TableIndices = Mapping[str, np.ndarray]
TableValues = dict[str, np.ndarray]


def build_terms(settings: PredictorConfig) -> list[Term]:
    """Row 0 of a table is its bias, and the other rows are its factors."""
    factors = range(1, settings.rank + 1)
    if settings.kind == "tensor":
        return [((USER, ITEM, AGE) if settings.age else (USER, ITEM), row) for row in (0, *factors)]
    if settings.kind == "mean":
        return [((table,), 0) for table in (ALL, ITEM, *[ITEM_AGE] * settings.age)]
    biases = (ALL, USER, ITEM, *[AGE] * settings.age, *(USER_DAY, ITEM_AGE) * settings.drift)
    return [((table,), 0) for table in biases] + [((USER, ITEM), row) for row in factors]


def build_indices(users: np.ndarray, items: np.ndarray, periods: np.ndarray, days: np.ndarray) -> TableIndices:
    return {
        ALL: np.zeros(len(users), np.int32),
        USER: users,
        ITEM: items,
        AGE: periods,
        ITEM_AGE: np.where(items < 0, -1, items * AGE_PERIOD_COUNT + periods).astype(np.int32),
        USER_DAY: days,
    }


def evaluate_terms(terms: list[Term], values: TableValues, indices: TableIndices) -> np.ndarray:
    total = np.zeros(len(indices[ALL]))
    for tables, row in terms:
        total += math.prod(values[table][row][indices[table]] for table in tables)
    return total


class UserDayIndex:
    """An index of the (user, day) pairs that have a rating, sorted by user and then by day."""

    def __init__(self, users: np.ndarray, times: np.ndarray) -> None:
        self.keys, self.first_rows = np.unique(self._to_keys(users, times), return_index=True)

    @property
    def users(self) -> np.ndarray:
        return self.keys >> 32

    def find_indices(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Each pair's index, or -1 if the user has no rating on that day."""
        keys = self._to_keys(users, times)
        positions = np.searchsorted(self.keys, keys)
        return np.where(np.append(self.keys, 0)[positions] == keys, positions, -1).astype(np.int32)

    @staticmethod
    def _to_keys(users: np.ndarray, times: np.ndarray) -> np.ndarray:
        return (users.astype(np.int64) << 32) + times // DAY + 2**31

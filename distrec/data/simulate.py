"""Simulates rating logs with known true ratings and propensities, in linear time.

A true rating is the sum of a user bias, an item bias, the product of their factors and a drift with item age.
Exposure is biased: active users and popular items have most ratings, and exposure decays with item age.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.core.arrays import lengths_to_offsets
from distrec.data.schema.columns import DAY, ITEM, RATING, RELEASED, SECOND, TEXT, TIME, USER

TRUE_RATING, TRUE_PROPENSITY, DISHONEST = "true_rating", "true_propensity", "dishonest"
MIN_RATING, MAX_RATING = 1, 5
FACTOR_COUNT = 3
# The log runs for this many periods of 300 days, from the start of 2004.
PERIOD_COUNT, PERIOD_SECONDS, START_TIME = 24, 300 * DAY // SECOND, 1_072_915_200
RATINGS_PER_TABLE = 500_000
SENTIMENT_WORDS = (
    ("awful", "broken", "useless", "junk", "regret", "refund"),
    ("poor", "flimsy", "disappointing", "weak", "overpriced", "meh"),
    ("okay", "average", "passable", "ordinary", "mixed", "fair"),
    ("good", "solid", "pleasant", "handy", "decent", "satisfied"),
    ("superb", "perfect", "wonderful", "love", "flawless", "delighted"),
)
NEUTRAL_WORDS = (
    "it",
    "arrived",
    "today",
    "for",
    "my",
    "home",
    "and",
    "the",
    "box",
    "was",
    "this",
    "one",
    "really",
    "quite",
)


@dataclass(frozen=True)
class SimulationConfig:
    user_count: int = 2000
    item_count: int = 1000
    # The approximate row count.
    rating_count: int = 60_000
    # How far a typical item's rating falls over its life.
    drift: float = 1.0
    # The fraction of rows that have a review and no rating.
    missing_fraction: float = 0.0
    # The fraction of users who report 6 - r, while their reviews reflect r.
    dishonest_fraction: float = 0.0
    text: bool = True
    seed: int = 0


@dataclass(frozen=True)
class _SimulatedUsers:
    first_index: int
    activity: np.ndarray
    biases: np.ndarray
    factors: np.ndarray
    dishonest: np.ndarray


class RatingSimulator:
    def __init__(self, config: SimulationConfig) -> None:
        self.config = config
        random = np.random.default_rng([config.seed, 0])
        log_popularity, self.biases, self.drifts, decay = random.standard_normal((4, config.item_count))
        self.biases = 0.25 * self.biases + 0.15 * log_popularity
        self.factors = random.standard_normal((config.item_count, FACTOR_COUNT)) * [0.45, 0.25, 0.25]
        self.drifts = config.drift * (1 + 0.8 * self.drifts)
        self.release_periods = np.maximum(
            random.integers(-PERIOD_COUNT // 3, PERIOD_COUNT * 2 // 3, config.item_count), 0
        )
        ages = np.arange(PERIOD_COUNT) - self.release_periods[:, None]
        probabilities = (
            (ages >= 0) * np.exp(0.8 * log_popularity)[:, None] * (1.0 + np.abs(ages)) ** -np.exp(0.2 * decay)[:, None]
        )
        # The probability of drawing each item in each period.
        self.probabilities = probabilities / probabilities.sum()
        self.draws_per_user = self._solve_draws_per_user()

    def generate_items(self) -> pa.Table:
        released = pa.array(START_TIME + self.release_periods * PERIOD_SECONDS).cast(pa.timestamp("s", "UTC"))
        return pa.table({ITEM: _format_ids("item-", np.arange(self.config.item_count)), RELEASED: released})

    def generate_events(self) -> Iterator[pa.Table]:
        """A user rates an item at their first draw of it, so a row's propensity is that of a draw with none before."""
        cumulative, earlier = np.cumsum(self.probabilities), np.cumsum(self.probabilities, axis=1) - self.probabilities
        for users, random in self._generate_users(1):
            rates = self.draws_per_user * users.activity
            user_indices = np.repeat(np.arange(len(rates)), random.poisson(rates))
            cells = np.minimum(np.searchsorted(cumulative, random.random(len(user_indices))), len(cumulative) - 1)
            drawn = np.unique(user_indices * self.probabilities.size + cells)
            user_indices, cells = np.divmod(
                drawn[np.diff(drawn // PERIOD_COUNT, prepend=-1) > 0], self.probabilities.size
            )
            rates = rates[user_indices]
            propensities = np.exp(-rates * earlier.flat[cells]) * -np.expm1(-rates * self.probabilities.flat[cells])
            columns = self._build_columns(users, user_indices, cells, random)
            truth = columns[RATING]
            # Noise with mean 0 that stays on the scale, then rounding that does too.
            noisy = truth + 0.6 * (
                MIN_RATING
                + random.binomial(MAX_RATING - MIN_RATING, (truth - MIN_RATING) / (MAX_RATING - MIN_RATING))
                - truth
            )
            honest_ratings = np.floor(noisy + random.random(len(truth)))
            reported_ratings = np.where(
                users.dishonest[user_indices], MIN_RATING + MAX_RATING - honest_ratings, honest_ratings
            )
            columns[RATING] = pa.array(
                reported_ratings, mask=random.random(len(reported_ratings)) < self.config.missing_fraction
            )
            if self.config.text:
                columns[TEXT] = _generate_reviews(honest_ratings, random)
            yield pa.table(columns | {TRUE_RATING: truth, TRUE_PROPENSITY: propensities})

    def generate_ground_truth(self) -> Iterator[pa.Table]:
        """True ratings of users, items and periods that are drawn evenly: about a fifth as many as the log has."""
        at_risk = np.flatnonzero(self.probabilities)
        for users, random in self._generate_users(2):
            count = max(1, self.config.rating_count * len(users.activity) // self.config.user_count // 5)
            user_indices = np.sort(random.integers(len(users.activity), size=count))
            yield pa.table(self._build_columns(users, user_indices, random.choice(at_risk, count), random))

    def _build_columns(
        self, users: _SimulatedUsers, user_indices: np.ndarray, cells: np.ndarray, random: np.random.Generator
    ) -> dict:
        items, periods = np.divmod(cells, PERIOD_COUNT)
        relative_ages = np.log1p(periods - self.release_periods[items]) / np.log(PERIOD_COUNT)
        factors = np.einsum("rk,rk->r", users.factors[user_indices], self.factors[items])
        truth = (
            3.1 + users.biases[user_indices] + self.biases[items] + factors + self.drifts[items] * (0.5 - relative_ages)
        )
        times = START_TIME + periods * PERIOD_SECONDS + random.integers(PERIOD_SECONDS, size=len(cells))
        return {
            USER: _format_ids("user-", users.first_index + user_indices),
            ITEM: _format_ids("item-", items),
            TIME: pa.array(times).cast(pa.timestamp("s", "UTC")),
            RATING: np.clip(truth, MIN_RATING, MAX_RATING),
            DISHONEST: users.dishonest[user_indices],
        }

    def _generate_users(self, stream: int) -> Iterator[tuple[_SimulatedUsers, np.random.Generator]]:
        """Yield the users in batches. They are identical for every `stream`; only the generator differs."""
        config = self.config
        size = int(np.clip(RATINGS_PER_TABLE * config.user_count // config.rating_count, 1, RATINGS_PER_TABLE))
        for first in range(0, config.user_count, size):
            count = min(size, config.user_count - first)
            random = np.random.default_rng([config.seed, 3, first])
            log_activity, biases = random.standard_normal((2, count))
            factors = random.standard_normal((count, FACTOR_COUNT))
            factors[:, 0] = 0.9 * log_activity + 0.44 * factors[:, 0]
            users = _SimulatedUsers(
                first,
                _compute_activity(log_activity),
                0.3 * biases,
                factors,
                random.random(count) < config.dishonest_fraction,
            )
            yield users, np.random.default_rng([config.seed, stream, first])

    def _solve_draws_per_user(self) -> float:
        """More than the ratings per user, as an item that is drawn again is not rated again."""
        probabilities = np.sort(self.probabilities.sum(1))[:: 1 + self.config.item_count // 2000]
        activity = _compute_activity(np.random.default_rng(0).standard_normal(400))
        rates = np.outer(activity / activity.mean(), probabilities / probabilities.mean() / self.config.item_count)
        draws = target = self.config.rating_count / self.config.user_count
        for _ in range(20):
            draws *= target / (self.config.item_count * np.mean(-np.expm1(-draws * rates)))
        return draws


def _compute_activity(log_activity: np.ndarray) -> np.ndarray:
    return np.exp(log_activity - 0.5)


def _format_ids(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers + 1).cast(pa.string()), "")


def _generate_reviews(ratings: np.ndarray, random: np.random.Generator) -> pa.Array:
    """Generate reviews of neutral words, with a third replaced by sentiment words near the rating."""
    lengths = random.integers(6, 24, len(ratings))
    honest_ratings = np.repeat(ratings, lengths)
    level = (
        np.clip(np.rint(honest_ratings + random.normal(0, 0.8, len(honest_ratings))), MIN_RATING, MAX_RATING).astype(
            np.int64
        )
        - MIN_RATING
    )
    sentiment_indices = (
        len(NEUTRAL_WORDS)
        + level * len(SENTIMENT_WORDS[0])
        + random.integers(len(SENTIMENT_WORDS[0]), size=len(honest_ratings))
    )
    chosen = np.where(
        random.random(len(honest_ratings)) < 1 / 3,
        sentiment_indices,
        random.integers(len(NEUTRAL_WORDS), size=len(honest_ratings)),
    )
    words = pa.array([*NEUTRAL_WORDS, *np.ravel(SENTIMENT_WORDS)]).take(chosen)
    return pc.binary_join(pa.ListArray.from_arrays(lengths_to_offsets(lengths), words), " ")

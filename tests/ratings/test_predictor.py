"""Label fusion and the solver, against reference implementations."""

from dataclasses import replace

import numpy as np
import pytest

from distrec.config.resolve import resolve_config
from distrec.data.schema.columns import DAY
from distrec.tasks.rating.item_age import UNKNOWN_RELEASE_TIME, YEAR, ItemAges
from distrec.tasks.rating.label_fusion import LabelFusionConfig, fuse_labels
from distrec.tasks.rating.propensity_weights import PropensitySource
from distrec.tasks.rating.scale import RatingScale
from distrec.tasks.rating.terms import USER_TABLES, evaluate_terms
from distrec.tasks.rating.training_data import RatingHyperparameters, RatingTrainingData
from tests.ratings.support import SINGLE_PROCESS, build_rating_columns

USER_COUNT, ITEM_COUNT = 60, 40


def generate_low_rank_ratings(seed=0):
    """Noisy ratings of half of all pairs, generated from biases and one factor, and their noiseless values."""
    random = np.random.default_rng(seed)
    users, items = np.nonzero(random.random((USER_COUNT, ITEM_COUNT)) < 0.5)
    (user_biases, user_factors), (item_biases, item_factors) = (
        random.normal(0, 0.7, (2, size)) for size in (USER_COUNT, ITEM_COUNT)
    )
    truth = 3 + user_biases[users] + item_biases[items] + user_factors[users] * item_factors[items]
    times = random.integers(0, 6, len(users)) * 100 * DAY
    return build_rating_columns(users, items, truth + random.normal(0, 0.3, len(users)), times=times), truth


def build_training_data(rows, model="sctd", **settings):
    config = resolve_config(model, None, {f"predictor.{key}": value for key, value in settings.items()})
    return RatingTrainingData(
        rows,
        USER_COUNT,
        np.full(ITEM_COUNT, UNKNOWN_RELEASE_TIME),
        RatingScale(-9, 9, [-9, 9]),
        PropensitySource("none"),
        config,
        SINGLE_PROCESS,
    )


def predict_training_rows(training_data, solver):
    return evaluate_terms(solver.terms, solver.values, training_data.layout.indices)


def test_label_fusion_cases():
    nan = np.nan
    cases = [  # user, rating, score, then the target, its sample weight and whether the review is dropped
        (0, 4, nan, 4, 1, False), (0, nan, 2, 2, 0.5, False), (0, nan, nan, 0, 0, False), (0, 5, 4, 4.75, 1, False),
        (0, 1, 3, 1, 1, True),
        (1, 1, 5, 1, 1, True), (1, 1, 4, 1, 1, True), (1, 2, 2, 2, 1, False), (1, 3, 3, 3, 1, False),
        (2, 1, 5, 1, 1, True), (2, 1, 5, 1, 1, True),
    ]  # fmt: skip
    users, ratings, scores, targets, sample_weights, dropped = map(np.array, zip(*cases, strict=True))
    rows = build_rating_columns(users, np.arange(len(users)), ratings, scores=scores.astype(np.float32))
    fused_labels = fuse_labels(rows, 3, LabelFusionConfig(fill=0.5, epsilon=0.25, mu=2, iota=0.5), min_reviews=3)
    assert fused_labels.targets.tolist() == targets.tolist()
    assert fused_labels.sample_weights.tolist() == sample_weights.tolist()
    assert fused_labels.dropped_reviews.tolist() == dropped.tolist()
    assert fused_labels.dropped_users.tolist() == [False, True, False, False]

    off = fuse_labels(rows, 3, LabelFusionConfig(), min_reviews=3)
    assert np.array_equal(np.where(off.sample_weights > 0, off.targets, nan), ratings, equal_nan=True)
    assert not off.dropped_reviews.any() and not off.dropped_users.any()


def test_biases_match_ridge_solution_at_learned_penalties():
    rows, _ = generate_low_rank_ratings()
    training_data = build_training_data(rows, rank=0, implicit=False)
    solver = (
        training_data.create_solver(RatingHyperparameters()).run_sweeps(5).run_sweeps(1500, learn=False, penalty=2.0)
    )
    tables = [tables[0] for tables, _ in solver.terms]
    design = np.hstack(
        [np.eye(training_data.layout.sizes[table])[training_data.layout.indices[table]] for table in tables]
    )
    penalties = [
        0 if table == "all" else 2 * solver.noise_variance / solver.priors[table, 0][0].variance for table in tables
    ]
    diagonal = np.repeat(penalties, [training_data.layout.sizes[table] for table in tables])
    expected = np.linalg.solve(design.T @ design + np.diag(diagonal), design.T @ rows.ratings)
    assert np.concatenate([solver.values[table][0] for table in tables]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model", ["avg", "t-avg"])
def test_mean_baselines_match_group_means(model):
    rows, _ = generate_low_rank_ratings()
    training_data = build_training_data(rows, model)
    groups = training_data.layout.indices["item" if model == "avg" else "item_age"]
    means = [rows.ratings[groups == group].mean() for group in groups]
    assert predict_training_rows(
        training_data, training_data.create_solver(RatingHyperparameters()).run_sweeps(3)
    ) == pytest.approx(means)


@pytest.mark.parametrize("model", ["sctd", "mf", "ttf"])
def test_true_factor_is_recovered_and_others_are_pruned(model):
    rows, truth = generate_low_rank_ratings()
    training_data = build_training_data(rows, model)
    solver = training_data.create_solver(RatingHyperparameters()).run_sweeps(60)
    assert np.mean((predict_training_rows(training_data, solver) - truth) ** 2) < 0.03
    assert solver.residuals == pytest.approx(rows.ratings - predict_training_rows(training_data, solver))
    assert solver.noise_variance == pytest.approx(0.09, rel=0.25)
    assert solver.factor_count <= (4 if model == "ttf" else 2)


def test_dropped_users_affect_only_their_own_parameters():
    rows, _ = generate_low_rank_ratings()
    is_dishonest = rows.users < 5
    solvers = []
    for level in (-4, -7):
        corrupted = replace(
            rows, ratings=np.where(is_dishonest, level, rows.ratings), scores=rows.ratings.astype(np.float32)
        )
        training_data = build_training_data(corrupted)
        solvers.append(
            training_data.create_solver(RatingHyperparameters(LabelFusionConfig(mu=2, iota=0.5))).run_sweeps(25)
        )
        assert predict_training_rows(training_data, solvers[-1])[is_dishonest].mean() == pytest.approx(level, abs=0.1)
    first, second = (solver.values for solver in solvers)
    assert all(np.array_equal(first[table], second[table]) for table in first if table not in USER_TABLES)
    assert np.array_equal(first["user"][:, 5:], second["user"][:, 5:])


def test_age_counts_from_the_release_or_else_the_first_rating():
    rows = build_rating_columns([0, 1, 0, 1], [0, 0, 1, 1], [3] * 4, times=np.array([20, 24, 20, 24]) * YEAR)
    ages = ItemAges.from_rows(rows, np.array([UNKNOWN_RELEASE_TIME, 9 * YEAR]), SINGLE_PROCESS)
    assert ages.get_periods(rows.items, rows.times).tolist() == [0, 2, 5, 6]
    assert ages.get_period_labels()[1] == "1 to 3 years"
    assert ages.get_periods(np.array([-1, 1]), np.array([24 * YEAR, 0])).tolist() == [0, 0]

    short = ItemAges.from_rows(
        replace(rows, times=np.array([0, 40, 0, 5]) * DAY), np.full(2, UNKNOWN_RELEASE_TIME), SINGLE_PROCESS
    )
    assert short.get_period_labels()[:2] == ["0 to 2 days", "2 to 6 days"]

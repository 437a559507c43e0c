"""The driver's data stages of a rating run: from the read plan to shards and sentiment scores."""

import numpy as np

from distrec.config.run import Config
from distrec.core import storage, telemetry
from distrec.data import catalog, sources
from distrec.data.schema.columns import ITEM, PROPENSITY, RATING, TEXT, TIME, USER
from distrec.tasks.context import RunContext
from distrec.tasks.rating import dataset, input_checks
from distrec.tasks.rating.prepared_data import PreparedRatingData
from distrec.tasks.rating.propensity_weights import NONE, SAMPLE, SUPPLIED, PropensitySource
from distrec.tasks.rating.sentiment import stages
from distrec.tasks.rating.splitting import has_test_split

REQUIRED_COLUMNS: tuple[str, ...] = (USER, ITEM, RATING)
# Every model reads the text, because duplicates of a review must be in one split for all models.
OPTIONAL_COLUMNS: tuple[str, ...] = (TIME, TEXT, PROPENSITY)
# With fewer rated reviews, the sentiment model is not trained.
MIN_RATED_REVIEWS = 30
_PROPENSITY_DESCRIPTIONS = {
    "dynamic": "estimated by user, item and period",
    "static": "estimated by user and item",
    SUPPLIED: "as supplied",
    SAMPLE: "from the randomly exposed sample",
}


def prepare_rating_data(context: RunContext) -> PreparedRatingData:
    config, executor, cache_directory = context.config, context.executor, context.cache_directory
    test_uri, sample_uri = config.split.test_file, config.propensity.sample
    test_plan = (
        sources.build_read_plan(storage.resolve_uri(test_uri), config, REQUIRED_COLUMNS, (TIME,)) if test_uri else None
    )
    sample_ratings = (
        input_checks.read_sample(storage.resolve_uri(sample_uri), config)
        if sample_uri and config.propensity.kind != NONE
        else None
    )
    events = context.get_interactions()
    input_checks.check_events(executor, context.events, events, config)
    items, _ = catalog.build_catalog(executor, events, context.items, context.item_plan, cache_directory)
    split_timestamps = context.get_split_timestamps(1 + has_test_split(config.split))
    data = dataset.prepare_dataset(
        executor, events, items[ITEM].combine_chunks(), test_plan, split_timestamps, config, cache_directory
    )
    counts, has_timestamps = data.counts, TIME in context.events.columns
    if sample_ratings is not None:
        input_checks.check_sample(sample_uri, sample_ratings, data.full_scale)

    telemetry.log_message(f"Ratings run from {data.full_scale.low:g} to {data.full_scale.high:g}")
    if counts["superseded"]:
        telemetry.log_message(f"Left out {counts['superseded']:,} rows: the user's latest rating of the item counts")
    if counts["unrated"]:
        telemetry.log_message(f"{counts['unrated']:,} rows have no rating")
    if not has_timestamps and (config.predictor.age or config.predictor.drift or config.propensity.kind == "dynamic"):
        telemetry.log_message("The events have no times, so no term or propensity depends on time")
        config = config.with_section("predictor", age=False, drift=False)
    if config.sentiment.use and (counts["rated_reviews"] < MIN_RATED_REVIEWS or len(data.scale.classes) < 2):
        reason = "too few rated reviews to learn from" if counts["reviews"] else "no review text"
        telemetry.log_message(f"The events have {reason}, so the ratings are used without sentiment")
        config = config.with_section("sentiment", use=False)
    source = _select_propensity_source(config, has_timestamps, bool(counts["propensities"]), sample_ratings)
    if source.name != NONE:
        telemetry.log_message(f"Propensities are {_PROPENSITY_DESCRIPTIONS[source.name]}")
    sentiment_scores = (
        stages.score_reviews(executor, data, config, cache_directory, context.open_checkpoints())
        if config.sentiment.use
        else None
    )
    return PreparedRatingData(
        config, items, data, sentiment_scores, source, has_timestamps, context.output_directory, context.demo
    )


def _select_propensity_source(
    config: Config, has_timestamps: bool, has_propensities: bool, sample: np.ndarray | None
) -> PropensitySource:
    if config.propensity.kind == NONE:
        return PropensitySource(NONE)
    if sample is not None:
        return PropensitySource(SAMPLE, sample)
    return PropensitySource(SUPPLIED if has_propensities else config.propensity.kind if has_timestamps else "static")

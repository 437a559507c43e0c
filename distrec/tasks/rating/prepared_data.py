"""The output of preprocessing, which the driver sends to every worker."""

from dataclasses import dataclass

import pyarrow as pa

from distrec.config.run import Config
from distrec.tasks.rating.dataset import RatingDataset
from distrec.tasks.rating.propensity_weights import PropensitySource
from distrec.tasks.rating.sentiment.stages import SentimentScores


@dataclass(frozen=True)
class PreparedRatingData:
    """A worker's input. Its size does not depend on the number of events or users."""

    # Model components that the data cannot support are disabled in this copy of the config.
    config: Config
    catalog: pa.Table
    dataset: RatingDataset
    sentiment_scores: SentimentScores | None
    propensity_source: PropensitySource
    has_timestamps: bool
    # None evaluates without refitting or saving.
    output_directory: str | None
    demo: bool

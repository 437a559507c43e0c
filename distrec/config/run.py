"""The config that holds all settings of a run."""

import re
from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from distrec.config.base import ConfigSection
from distrec.config.next_item import EaseConfig, EventTypesConfig, GraphConfig, NetworkConfig, RerankerConfig
from distrec.config.operations import CheckpointConfig, GateConfig, MonitoringConfig, RegistryConfig, TrackingConfig
from distrec.config.rating import (
    CombinationConfig,
    PredictorConfig,
    PropensityConfig,
    RatingScaleConfig,
    SentimentConfig,
)
from distrec.config.reading import ReaderConfig
from distrec.tasks.model_registry import get_model_spec


def _parse_datetime(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return (date if len(value) <= 10 else datetime).fromisoformat(value)
    except ValueError:
        raise ValueError("expected a day or a time, such as 2024-05-31 or 2024-05-31T18:00Z") from None


def _strip_days_suffix(value: Any) -> Any:
    return re.sub(r"\s*(d|days?)$", "", value) if isinstance(value, str) else value


DateOrDatetime = Annotated[datetime | date, BeforeValidator(_parse_datetime)]


class DataConfig(ConfigSection):
    """Where the input is, and where its prepared form is kept."""

    events: str | None = None
    """The events' URI; `--events` sets it."""
    items: str | None = None
    """The item file's URI; `--items` sets it."""
    since: DateOrDatetime | None = None
    """The first day or time to read, in UTC unless it has an offset."""
    until: DateOrDatetime | None = None
    """The last day or time to read."""
    window: Annotated[int, BeforeValidator(_strip_days_suffix), Field(ge=1, le=100_000)] | None = None
    """The number of days to read, ending with `until` or else with the newest day of the input."""
    cache: str | None = None
    """Where prepared data and checkpoints are kept. By default `.distrec` beside the run."""
    shard_rows: int = Field(2_000_000, ge=1)
    """Rows per prepared shard, on average. One task holds one shard in memory."""
    rows_at_once: int = Field(32_000_000, ge=1)
    """The maximum number of events in memory over all next-item workers. A longer log is read in shard groups."""


class SplitConfig(ConfigSection):
    """Which events are held out."""

    by: Literal["auto", "user", "time", "session", "random", "folds"] = "auto"
    """`user` holds out each user's last events or orders, `time` cuts the whole log at a time, and `session` holds out
    whole users. `auto` takes the first that suits the log.
    For rating models, `random` is the default, and `folds` averages five random splits."""
    fold: int = Field(0, ge=0, le=4)
    """Which of the five random splits `random` is, and `folds` saves the model of."""
    test_file: str | None = None
    """The URI of ratings to test on, instead of a split of the events."""
    test: bool = True
    """Hold out a test split as well as a validation split."""
    share: float = Field(0.1, gt=0, lt=0.5)
    """The fraction of the events in each held-out split, for a time or random split."""
    scored: int | None = Field(None, ge=100)
    """The approximate maximum of next-item targets scored per split. The default falls as the catalog grows."""
    ties: Literal["file", "shuffle"] = "file"
    """The order of a user's events that have the same time."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the split, apart from `seed` so that runs can share a split."""


class OptimizerConfig(ConfigSection):
    """Adam, and the moving average of the weights."""

    learning_rate: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    """Adam's step size. `auto` is 0.002 up to a batch of 1,024, and grows with the batch's square root to 0.008."""
    batch: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """Targets per step, over all workers. `auto` is the largest power of 2 from 1,024 to 65,536 that leaves an epoch
    256 steps."""
    average: float = Field(0.995, ge=0, lt=1)
    """The decay of the weights' exponential moving average, which is evaluated and saved. 0 disables it."""

    def resolve_for(self, target_count: int) -> OptimizerConfig:
        """Replace `auto` by the values for an epoch of `target_count` targets."""
        largest_batch = 2 ** min(max((target_count // 256).bit_length() - 1, 10), 16)
        batch = largest_batch if self.batch == "auto" else self.batch
        scaled_rate = 2e-3 * min(max(batch / 1024, 1), 16) ** 0.5
        learning_rate = scaled_rate if self.learning_rate == "auto" else self.learning_rate
        return self.model_copy(update={"batch": batch, "learning_rate": learning_rate})


class RayConfig(ConfigSection):
    """The Ray engine."""

    address: str | None = None
    """The cluster to join. By default `RAY_ADDRESS`, and without that a private Ray on this machine."""
    zero: int = Field(0, ge=0, le=3)
    """DeepSpeed's ZeRO stage for the dense weights. 3 also shards a row-sparse item table across the workers."""


class Config(ReaderConfig):
    """Every setting of a run."""

    model: str = "mabsrec"
    """The model's name; the command sets it."""
    out: str | None = None
    """The run's directory; `--out` sets it. `{time}` stands for the time of the start."""
    overwrite: bool = False
    """Replace a finished run in `out`; `--overwrite` sets it."""
    preset: Literal["default", "paper"] = "default"
    """`paper` changes the defaults to the published method."""
    engine: Literal["auto", "local", "ray"] = "auto"
    """`auto` is local for one worker and data that fits in memory, else Ray."""
    workers: int = Field(1, ge=1)
    """Training processes."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` selects CUDA if it is available."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` trains with bf16 matrix products on devices that support them."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the weights, batches and dropout."""
    epochs: int = Field(100, ge=1)
    """The maximum number of passes over the training split."""
    patience: int = Field(3, ge=1)
    """Stop after this many epochs without gain on validation."""
    refit: bool = True
    """After scoring, train briefly on all events, so that the saved model knows the newest."""
    rerank: bool = True
    """Fit the ranker, and use it if it helps on validation."""
    exclude_seen: Literal["auto"] | bool = "auto"
    """Leave a user's own items out of their list. `auto` keeps them where validation targets often repeat."""

    data: DataConfig = DataConfig()
    split: SplitConfig = SplitConfig()
    events: EventTypesConfig = EventTypesConfig()
    network: NetworkConfig = NetworkConfig()
    graph: GraphConfig = GraphConfig()
    ease: EaseConfig = EaseConfig()
    ranker: RerankerConfig = RerankerConfig()
    rating: RatingScaleConfig = RatingScaleConfig()
    sentiment: SentimentConfig = SentimentConfig()
    combination: CombinationConfig = CombinationConfig()
    propensity: PropensityConfig = PropensityConfig()
    predictor: PredictorConfig = PredictorConfig()
    optimiser: OptimizerConfig = OptimizerConfig()
    ray: RayConfig = RayConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    gate: GateConfig = GateConfig()
    registry: RegistryConfig = RegistryConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
    tracking: TrackingConfig = TrackingConfig()

    @model_validator(mode="after")
    def _check_task_constraints(self) -> Self:
        get_model_spec(self.model).task.check_config(self)
        return self

    def with_section(self, section: str, **changes: object) -> Self:
        """Return a copy in which the fields of `section` have the values in `changes`, without validating them."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})

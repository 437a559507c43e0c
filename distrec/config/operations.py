"""Settings for running unattended."""

from pydantic import Field

from distrec.config.base import ConfigSection


class CheckpointConfig(ConfigSection):
    """Checkpoints, from which the same command resumes."""

    seconds: float = Field(600, ge=0)
    """The maximum time between two checkpoints. There is one after each epoch too."""


class GateConfig(ConfigSection):
    """What a retrained model must meet to be promoted."""

    least_users: int = Field(30, ge=2)
    """With fewer held-out users than this, the verdict is `undecided`."""
    least_size: float = Field(0.8, ge=0, le=1)
    """The fraction of the current version's events that the input must still have, over the days not yet expired."""
    least_day: float = Field(0.6, ge=0, le=1)
    """The fraction of a quiet day's events below which the newest day may be cut short. 0 disables the check."""


class RegistryConfig(ConfigSection):
    """The registry that `retrain` writes to."""

    uri: str | None = None
    """Its directory; `--registry` sets it."""
    lists: str | None = None
    """A directory in which `retrain` keeps every user's list, in a directory for each version that becomes current."""
    list_length: int = Field(10, ge=1, le=10_000)
    """The items in each of those lists."""
    keep: int = Field(5, ge=2)
    """Promoted versions to keep. As many others are kept beside them."""
    cold_every: int = Field(7, ge=1)
    """Every this many promoted versions, one is trained from scratch instead of fine-tuned."""


class MonitoringConfig(ConfigSection):
    """Where a run serves its Prometheus metrics while it works."""

    port: int | None = Field(None, ge=1, le=65535)
    """The port of `/metrics`. By default nothing listens."""
    host: str = "127.0.0.1"
    """The address to listen on. The metrics need no token, and hold no id."""


class TrackingConfig(ConfigSection):
    """Experiment trackers, which get a run's settings, curves and results when it ends."""

    mlflow: str | None = None
    """An MLflow tracking URI. `MLFLOW_EXPERIMENT_NAME` names the experiment."""
    tensorboard: str | None = None
    """A local directory for TensorBoard's event files."""

"""The input of a task's training."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from distrec.artifacts.model_artifact import ModelArtifact
from distrec.config.run import Config
from distrec.core import storage, telemetry
from distrec.data import cache, interactions, sources
from distrec.training.checkpoint import CheckpointManager

if TYPE_CHECKING:
    from distrec.runtime.executor import Executor

# Settings that determine where and how a run executes, but not its result. Cache keys exclude them.
LOCATION_KEYS: dict[str, Any] = dict.fromkeys(
    ("out", "overwrite", "checkpoint", "monitoring", "tracking", "registry"), True
)
LOCATION_KEYS["data"] = {"cache", "events", "items"}
EXECUTION_KEYS: dict[str, Any] = dict.fromkeys(("engine", "workers", "ray", "device", "precision"), True)


def compute_input_key(
    config: Config, events: sources.ReadPlan, items: pa.Table | None, excluded_keys: dict[str, Any]
) -> str:
    """Hash the content of the input and all settings except `excluded_keys`."""
    items_digest = items and hashlib.sha256(storage.serialize_table(items)).hexdigest()
    auxiliary_fingerprints = [
        sources.compute_fingerprint(sources.build_read_plan(storage.resolve_uri(uri), config, ()))
        for uri in filter(None, (config.split.test_file, config.propensity.sample))
    ]
    return cache.compute_key(
        sources.compute_fingerprint(events),
        items_digest,
        auxiliary_fingerprints,
        config.model_dump(mode="json", exclude=excluded_keys),
    )


@dataclass(frozen=True)
class RunContext:
    """The config, input and locations of one run.

    Attributes:
        config: The resolved settings.
        executor: Runs the data stages and the training workers.
        events: The read plan of the event log.
        items: The content of the item file, if there is one.
        item_plan: The read plan of `items`.
        cache_directory: The root directory of prepared data.
        output_directory: Receives the run's files. With None, the model is evaluated but not refitted or saved.
        demo: Whether the input is generated demo data.
        split_timestamps: With `split.by=time`, the start times of the held-out splits. Overrides `split.share`.
        checkpoint_directory: Holds the checkpoints. It is the same on every invocation of one command.
    """

    config: Config
    executor: Executor
    events: sources.ReadPlan
    items: pa.Table | None
    item_plan: sources.ReadPlan | None
    cache_directory: str
    output_directory: str | None
    demo: bool = False
    split_timestamps: list[int] | None = None
    checkpoint_directory: str | None = None
    # A list, so that copies made with `dataclasses.replace` share the memoized value.
    _interactions: list[interactions.ShardedInteractions] = field(default_factory=list)

    def get_interactions(self) -> interactions.ShardedInteractions:
        """Return the events sharded by user. The first call runs the shuffle."""
        if not self._interactions:
            self._interactions.append(
                interactions.partition_by_user(
                    self.executor, self.events, self.cache_directory, self.config.data.shard_rows
                )
            )
        return self._interactions[0]

    def get_split_timestamps(self, split_count: int) -> list[int]:
        """Return the start times of `split_count` held-out splits. Empty unless `split.by` is `time`."""
        split = self.config.split
        return self.split_timestamps or (
            self.get_interactions().get_split_timestamps(split.share, split_count) if split.by == "time" else []
        )

    def open_checkpoints(self, base_model: ModelArtifact | None = None) -> CheckpointManager | None:
        """Open the checkpoints of this input, config and `base_model`, and delete the command's stale ones."""
        if self.checkpoint_directory is None or self.output_directory is None:
            return None
        key = cache.compute_key(
            compute_input_key(self.config, self.events, self.items, LOCATION_KEYS | EXECUTION_KEYS),
            self.split_timestamps,
            base_model and base_model.version,
        )
        for stale_key in set(storage.list_names(self.checkpoint_directory)) - {key}:
            telemetry.log_message(
                "The data or the settings have changed since the last checkpoint, so training starts from scratch"
            )
            storage.delete_path(storage.join(self.checkpoint_directory, stale_key))
        return CheckpointManager(storage.join(self.checkpoint_directory, key), self.config.checkpoint.seconds)


@dataclass(frozen=True)
class WarmStartOptions:
    """The parameters of fine-tuning.

    Attributes:
        base_model: The model whose weights initialize training.
        current_model: The model to compare the result with, if any.
        unseen_fraction: The training events that `base_model` was not fitted on, as a fraction of all events.
        held_out_fraction: The held-out events, as a fraction of all events.
        seen_until: The timestamp of the newest event that any component of `base_model` was fitted on.
    """

    base_model: ModelArtifact
    current_model: ModelArtifact | None
    unseen_fraction: float
    held_out_fraction: float
    seen_until: int

"""Create a candidate version: check the input, train or refresh the catalog, and check the model."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from distrec.artifacts import model_artifact
from distrec.artifacts.registry import UNDECIDED, ModelRegistry, VersionRecord
from distrec.core import storage, telemetry
from distrec.core.errors import InsufficientDataError
from distrec.data.catalog import build_catalog
from distrec.data.schema.columns import ITEM
from distrec.data.sources.planning import UNBOUNDED_TIME_RANGE
from distrec.tasks.base import get_task
from distrec.tasks.context import RunContext, WarmStartOptions
from distrec.tasks.loading import load_and_verify_model
from distrec.tasks.results import TrainingResult
from distrec.workflows import catalog_refresh, gate_input_checks, gate_model_checks, input_statistics
from distrec.workflows.promotion_gate import GateVerdict, PromotionGate
from distrec.workflows.run_directory import METRICS_JSON_FILE

DAILY_COUNTS_FILE = "days.json"
# Half of the new events are held out, or up to this many if that is more.
MIN_HELD_OUT_TARGETS = 2000


@dataclass(frozen=True)
class CandidateOptions:
    """What a retraining run asks for.

    Attributes:
        version: The name that the candidate has claimed.
        parent: The current version's record, or None if there is nothing to compare with.
        previous_record: The newest record with a verdict, whether it was promoted or not.
        partition_days: The epoch day of each input file, if the input has daily partitions.
        allow_warm_start: Whether training may start from `parent`.
        allow_refresh: Whether to refresh the catalog of `parent` if too few events are new for training.
        always_train: Whether to train, for manual promotion, if too few events are new for a comparison.
        force: Whether to pass in spite of failed checks.
    """

    version: str
    parent: VersionRecord | None
    previous_record: VersionRecord | None
    partition_days: np.ndarray | None
    allow_warm_start: bool
    allow_refresh: bool
    always_train: bool
    force: bool


@dataclass(frozen=True)
class CandidateResult:
    """`data` and `fields` go into the version's record. `trained` is None unless a model was trained."""

    verdict: GateVerdict
    data: dict[str, Any]
    fields: dict[str, Any] = field(default_factory=dict)
    trained: TrainingResult | None = None


class Candidate:
    """One attempt at the registry's next version, whose files go to `context.output_directory`."""

    def __init__(self, context: RunContext, registry: ModelRegistry, options: CandidateOptions) -> None:
        self.context, self.registry, self.options, self.parent = context, registry, options, options.parent
        self.settings, self.events = context.config.gate, context.get_interactions()
        self.parent_counts, self.parent_watermark, parent_trailing_users = Counter[int](), UNBOUNDED_TIME_RANGE[0], 0
        if parent := self.parent:
            stored_counts = storage.read_json(registry.get_version_path(parent["version"], DAILY_COUNTS_FILE))
            self.parent_counts.update({int(day): count for day, count in stored_counts.items()})
            self.parent_watermark = parent["data"]["newest"]
            if (parent_trailing_users := parent["data"].get("trailing_users")) is None:
                self.parent_watermark = input_statistics.clamp_watermark(self.parent_watermark, self.parent_counts)
        self.statistics = input_statistics.compute_input_statistics(
            context.executor, self.events, self.parent_watermark, options.partition_days
        )
        # The parent was trained on its own events after the watermark too.
        self.new_user_count = max(0, self.statistics.new_user_count - (parent_trailing_users or 0))
        self.gate = PromotionGate(options.previous_record, self.statistics.watermark, options.force)
        self.data = {
            "events": self.events.summary.event_count,
            "newest": self.statistics.watermark,
            "last_day": self.statistics.last_day,
            "trailing_users": self.statistics.trailing_user_count,
        }

    def create_version(self) -> CandidateResult:
        gate, options = self.gate, self.options
        self._write_daily_counts(self.statistics.daily_counts)
        self._check_input()
        if gate.is_blocked:
            return CandidateResult(gate.create_verdict(), self.data)
        if self.parent and self.new_user_count < self.settings.least_users:
            if options.allow_refresh and (catalog := self._build_changed_catalog()) is not None:
                return self._refresh_catalog(self.parent, catalog)
            gate.add_failures(gate_model_checks.check_user_count(self.new_user_count, self.settings))
            if gate.is_blocked and not options.always_train:
                return CandidateResult(gate.create_verdict(), self.data)
        try:
            return self._train_and_check()
        except InsufficientDataError as error:
            return CandidateResult(GateVerdict(UNDECIDED, str(error)), self.data)

    @cached_property
    def _parent_model(self) -> model_artifact.ModelArtifact:
        assert self.parent
        return self.registry.open_version(self.parent["version"])

    @cached_property
    def _parent_catalog(self) -> pa.Table:
        return self._parent_model.read_table(model_artifact.CATALOG_FILE)

    def _write_daily_counts(self, counts: Counter[int]) -> None:
        uri = self.registry.get_version_path(self.options.version, DAILY_COUNTS_FILE)
        storage.write_json(uri, dict(sorted(counts.items())))

    def _check_input(self) -> None:
        gate, statistics, context = self.gate, self.statistics, self.context
        if context.items is not None:
            previous_catalog = self._parent_catalog if self.parent else None
            gate.add_failures(gate_model_checks.check_availability(context.items, previous_catalog))
        if not self.parent:
            return
        parent_metrics = storage.read_json(self.registry.get_version_path(self.parent["version"], METRICS_JSON_FILE))
        time_range = context.events.time_range
        last_day = self.parent["data"].get("last_day", input_statistics.get_day_label(self.parent_watermark))
        gate.add_failures(gate_input_checks.check_history(statistics, self.parent_counts, time_range, self.settings))
        gate.add_failures(gate_input_checks.check_duplicates(self.events.summary, statistics, parent_metrics["data"]))
        gate.add_failures(gate_input_checks.check_new_days(statistics, last_day, self.settings))

    def _build_changed_catalog(self) -> pa.Table | None:
        """The parent's catalog with the item file's attributes, or None if that changes nothing."""
        context = self.context
        if context.items is None:
            return None
        catalog, _ = build_catalog(
            context.executor, self.events, context.items, context.item_plan, context.cache_directory
        )
        catalog = catalog_refresh.align_catalog(catalog, self._parent_catalog[ITEM])
        return None if catalog.equals(self._parent_catalog) else catalog

    def _refresh_catalog(self, parent: VersionRecord, catalog: pa.Table) -> CandidateResult:
        """The record describes the events that the model was trained on, so that newer ones still count as new."""
        directory = self.registry.get_version_path(self.options.version)
        catalog_refresh.copy_version(self.registry, parent["version"], directory, catalog)
        self._write_daily_counts(self.parent_counts)
        self.gate.measurements |= {key: value for key, value in parent["gate"].items() if key != "failures"}
        self._check_recommendations()
        verdict = self.gate.create_verdict(f"the catalogue of {parent['version']} is refreshed, without training")
        data = {key: parent["data"][key] for key in self.data if key in parent["data"]}
        fields = {"has_model": True, "settings": parent["settings"], "warm_starts": parent["warm_starts"]}
        return CandidateResult(verdict, data, fields)

    def _train_and_check(self) -> CandidateResult:
        gate, parent = self.gate, self.parent
        is_comparable = bool(parent) and self.new_user_count >= self.settings.least_users
        is_warm_start = is_comparable and self.options.allow_warm_start
        trained = self._train_model(self._parent_model if is_comparable else None, is_warm_start)
        scores = gate_model_checks.measure_scores(trained)
        gate.measurements |= scores
        if scores["users"] >= self.settings.least_users:
            retained_count = self.statistics.daily_counts.total() - self.statistics.new_event_count
            expired_fraction = max(0, 1 - retained_count / self.parent_counts.total()) if parent else 0
            previous_scores = parent["gate"] if parent else {}
            gate.add_failures(gate_model_checks.check_scores(scores, previous_scores, expired_fraction))
        gate.add_failures(gate_model_checks.check_user_count(scores["users"], self.settings))
        self._check_recommendations()
        return CandidateResult(
            gate.create_verdict(gate_model_checks.describe_scores(scores)),
            self.data,
            {"has_model": True, "warm_starts": parent["warm_starts"] + 1 if parent and is_warm_start else 0},
            replace(trained, metrics=_rename_validation_to_test(trained.metrics)),
        )

    def _train_model(self, current_model: model_artifact.ModelArtifact | None, is_warm_start: bool) -> TrainingResult:
        """Train on all but the newest events, evaluate on those beside `current_model`, refit and save."""
        context, statistics, events = self.context, self.statistics, self.events
        event_count, max_fraction = events.summary.event_count, context.config.split.share
        [split_timestamp], held_out_fraction = events.get_split_timestamps(max_fraction, 1), max_fraction
        if current_model:
            target_count = min(max(statistics.new_event_count / 2, MIN_HELD_OUT_TARGETS), max_fraction * event_count)
            split_timestamp = statistics.get_suffix_start_time(target_count)
            held_out_count = statistics.new_event_count - statistics.count_events_before(split_timestamp)
            held_out_fraction = held_out_count / event_count
        if current_model and is_warm_start:
            telemetry.log_message(
                f"Starting from {current_model.version}, with {statistics.new_event_count:,} new events"
            )
            base_model, seen_until = current_model, self.parent_watermark
            unseen_fraction = statistics.count_events_before(split_timestamp) / event_count
        else:
            validation_timestamp = events.get_time_quantile(max(0, 1 - held_out_fraction - max_fraction))
            base_model = _train_from_scratch(context, [validation_timestamp, split_timestamp])
            unseen_fraction, seen_until = max_fraction, split_timestamp
        return get_task(context.config.model).fine_tune_model(
            _with_split_timestamps(context, "update", [split_timestamp]),
            WarmStartOptions(base_model, current_model, unseen_fraction, held_out_fraction, seen_until),
        )

    def _check_recommendations(self) -> None:
        with telemetry.track_progress("Checking the saved model"):
            model = load_and_verify_model(self.registry.open_version(self.options.version), "cpu")
            sample = self.gate.measurements["lists"] = gate_model_checks.measure_recommendations(model)
            previous_sample = self.parent["gate"].get("lists") if self.parent else None
            if self.parent and not previous_sample:
                previous_model = load_and_verify_model(self._parent_model, "cpu")
                previous_sample = gate_model_checks.measure_recommendations(previous_model)
        self.gate.add_failures(gate_model_checks.check_recommendations(sample, previous_sample))


def _train_from_scratch(context: RunContext, split_timestamps: list[int]) -> model_artifact.ModelArtifact:
    """Run ordinary training, with the events just before the gate's held-out events as the validation split."""
    directory = storage.join(context.cache_directory, "start")
    if not storage.exists(storage.join(directory, model_artifact.MODEL_DIRECTORY, model_artifact.MANIFEST_FILE)):
        telemetry.log_message("Training from scratch")
        step = _with_split_timestamps(context, "anew", split_timestamps)
        get_task(step.config.model).train_model(
            replace(step, config=step.config.model_copy(update={"refit": False}), output_directory=directory)
        )
    return model_artifact.ModelArtifact.open(directory)


def _with_split_timestamps(context: RunContext, step: str, split_timestamps: list[int]) -> RunContext:
    split = context.config.split.model_copy(
        update={"by": "time", "test": len(split_timestamps) > 1, "test_file": None, "fold": 0}
    )
    config = context.config.model_copy(update={"split": split})
    return replace(
        context,
        config=config,
        split_timestamps=split_timestamps,
        checkpoint_directory=storage.join(context.cache_directory, "checkpoints", step),
    )


def _rename_validation_to_test(metrics: dict[str, Any]) -> dict[str, Any]:
    """Report the held-out split as `test`, because fine-tuning selects nothing on it."""
    renamed = {"test" if key == "validation" else key: value for key, value in metrics.items()}
    if "baselines" in metrics:
        renamed["baselines"] = {name: _rename_validation_to_test(each) for name, each in metrics["baselines"].items()}
    return renamed | {
        key: _rename_validation_to_test(metrics[key]) for key in ("baseline", "fallback") if key in metrics
    }

"""One retraining run: read the input, train a version, evaluate it, and promote it if it passes the gate."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from distrec.artifacts import batch_output, forgetting, retention
from distrec.artifacts.registry import FAILED, PASSED, ModelRegistry, VersionRecord
from distrec.config.run import Config
from distrec.core import locks, storage, telemetry
from distrec.core.errors import DistrecError, InputError, TrainingInterruptedError
from distrec.data import cache
from distrec.runtime.ray.session import share_ray_session
from distrec.tasks.context import EXECUTION_KEYS, LOCATION_KEYS, compute_input_key
from distrec.tasks.model_registry import get_model_spec
from distrec.workflows import batch_inference, candidate, input_snapshot, promotion, tracking, train
from distrec.workflows.promotion_gate import GateVerdict

# Settings that may change without preventing a warm start.
_WARM_START_IGNORED_KEYS = LOCATION_KEYS | EXECUTION_KEYS | dict.fromkeys(("data", "gate", "columns", "read"), True)


@dataclass(frozen=True)
class RetrainResult:
    """The outcome of `retrain`.

    Attributes:
        record: The newest version's record, which is from an earlier run if `changed` is False.
        changed: Whether this run created a version.
        current: The name of the registry's current version, if it has one.
        held: Whether automatic promotion is on hold.
    """

    record: VersionRecord
    changed: bool
    current: str | None
    held: bool

    @property
    def promoted(self) -> bool:
        return self.current == self.record["version"]


def run_retraining(config: Config, inputs: train.RunInputs, cold: bool = False, force: bool = False) -> RetrainResult:
    if config.registry.uri is None:
        raise InputError("no registry to write to: pass --registry URI")
    config, inputs = train.resolve_input_uris(config, inputs)
    registry = ModelRegistry.create(config.registry.uri or "")
    with _hold_run_lock(registry) as run_lock, train.collect_run_metrics(config) as metrics, share_ray_session():
        try:
            result = _train_and_promote(_RetrainAttempt(registry, run_lock, config, inputs, cold, force))
        except TrainingInterruptedError:
            raise
        except Exception:
            telemetry.record_metric({"verdict": FAILED}, retrain_verdict=1)
            with contextlib.suppress(Exception):
                run_lock.verify_ownership()
                metrics.save_metrics(registry.uri)
            raise
        # The verdict stands, whatever fails from here on.
        telemetry.record_metric(
            {"verdict": result.record["verdict"]},
            retrain_verdict=1,
            newest_event_timestamp_seconds=result.record["data"]["newest"] / 1e9,
        )
        try:
            with _log_failure("delete old versions"):
                input_snapshot.unpin_input_files(registry)
                _apply_retention(registry, run_lock, config)
            if config.registry.lists and result.current:
                batch_inference.write_current_recommendations(registry, config)
            telemetry.record_metric(retrain_success_timestamp_seconds=time.time())
        finally:
            with _log_failure("save the run's metrics"):
                metrics.save_metrics(registry.uri)
    return result


@contextlib.contextmanager
def _hold_run_lock(registry: ModelRegistry) -> Iterator[locks.Lock]:
    """Make this the registry's only run. A `forget` that left work to a run is completed on entry and on exit."""
    with contextlib.ExitStack() as stack:
        with registry.hold_update_lock():
            if (run_lock := stack.enter_context(registry.try_run_lock())) is None:
                raise DistrecError(
                    f"{registry.uri}: another retraining run is in progress; run again when it has ended"
                )
            with _log_failure("erase the forgotten users"):
                forgetting.complete_pending_erasure(registry)
        try:
            yield run_lock
        finally:
            with _log_failure("erase the forgotten users"), registry.hold_update_lock():
                run_lock.verify_ownership()
                forgetting.complete_pending_erasure(registry)
                # Released under the update lock, so that no `forget` can defer to a run that has already ended.
                stack.close()


@contextlib.contextmanager
def _log_failure(action: str) -> Iterator[None]:
    """Log an error in clean-up instead of raising it. Every run repeats the clean-up."""
    try:
        yield
    except Exception as error:
        telemetry.log_message(f"Could not {action}; the next run tries again: {_describe_error(error)}")


def _describe_error(error: Exception) -> str:
    description = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return description.strip().splitlines()[0]


def _apply_retention(registry: ModelRegistry, run_lock: locks.Lock, config: Config) -> None:
    with registry.hold_update_lock():
        run_lock.verify_ownership()
        retention.prune_registry(registry, config.registry.keep)
        batch_output.prune_outputs(registry, config.registry.lists and storage.resolve_uri(config.registry.lists))


def _train_and_promote(attempt: _RetrainAttempt) -> RetrainResult:
    registry = attempt.registry
    record, changed = attempt.create_version()
    # This also promotes the version of an earlier run that was killed here, or that ran during a hold.
    if record["verdict"] == PASSED and record["version"] not in registry.read_pointer().promoted:
        if not changed:
            promotion.verify_version(registry, record["version"])
        if promotion.promote_if_unchanged(registry, record["version"], record["parent"]):
            return RetrainResult(record, changed, record["version"], held=False)
    pointer = registry.read_pointer()
    return RetrainResult(record, changed, pointer.version, pointer.held)


class _RetrainAttempt:
    def __init__(
        self,
        registry: ModelRegistry,
        run_lock: locks.Lock,
        config: Config,
        inputs: train.RunInputs,
        cold: bool,
        force: bool,
    ) -> None:
        self.registry, self.config, self.inputs, self.cold = registry, config, inputs, cold
        self.run_lock, self.force = run_lock, force
        self.version: str | None = None
        self.forgotten_hashes = registry.read_forgotten_hashes().tobytes()
        pointer = registry.read_pointer()
        self.parent = registry.read_record(pointer.version or "")
        _check_replacement(registry, self.parent, config.model, inputs.demo)
        self.record: VersionRecord = {
            "model": config.model,
            "demo": inputs.demo,
            "parent": pointer.version,
            "settings": cache.compute_key(config.model_dump(mode="json", exclude=_WARM_START_IGNORED_KEYS)),
            "work": "",
            "has_model": False,
            "warm_starts": 0,
            "data": {},
        }

    def create_version(self) -> tuple[VersionRecord, bool]:
        """Return a new version's record and True, or the last record and False if the input has not changed."""
        try:
            return self._train_version()
        except TrainingInterruptedError:
            raise
        except Exception as error:
            # If the store is what failed, this fails too, and the first error is the one to report.
            with contextlib.suppress(Exception):
                self._finalize_version(GateVerdict(FAILED, _describe_error(error)), fields={})
                if isinstance(error, InputError):
                    input_snapshot.unpin_input_files(self.registry)
                _apply_retention(self.registry, self.run_lock, self.config)
            raise

    def _train_version(self) -> tuple[VersionRecord, bool]:
        registry, config, record, started = self.registry, self.config, self.record, time.monotonic()
        request_key = cache.compute_key(
            config.model_dump(mode="json", exclude=LOCATION_KEYS | EXECUTION_KEYS), record["parent"], self.cold
        )
        source = input_snapshot.pin_input_files(self.inputs.events, registry, request_key)
        plan, items, item_plan = train.build_read_plan(config, replace(self.inputs, events=source))
        plan = replace(plan, forgotten_user_hashes=self.forgotten_hashes)
        record["data"] = {
            "fingerprint": compute_input_key(config, plan, items, LOCATION_KEYS | EXECUTION_KEYS),
            "files": len(plan.files),
        }
        last = next((each for each in reversed(registry.read_records()) if each["verdict"] != FAILED), None)
        satisfies_request = last and (not self.cold or (last["has_model"] and not last["warm_starts"]))
        satisfies_request = satisfies_request and last and (not self.force or last["verdict"] == PASSED)
        if last and satisfies_request and last["data"]["fingerprint"] == record["data"]["fingerprint"]:
            return last, False

        record["work"] = cache.compute_key(record["data"]["fingerprint"], request_key)
        self.version = registry.claim_version(work=record["work"])
        directory = registry.get_version_path(self.version)
        # A demo's data has nothing in common with real data.
        parent = self.parent if self.parent and self.parent["demo"] == self.inputs.demo else None
        has_same_settings = bool(parent) and not self.cold and self._get_parent_field("settings") == record["settings"]
        allow_warm_start = has_same_settings and self._get_parent_field("warm_starts") + 1 < config.registry.cold_every
        allow_warm_start = allow_warm_start and not self._has_parent_erased_users()
        options = candidate.CandidateOptions(
            version=self.version,
            parent=parent,
            previous_record=last,
            partition_days=input_snapshot.get_partition_days(source, plan),
            allow_warm_start=allow_warm_start,
            allow_refresh=bool(parent and parent["model"] == config.model) and not self.cold,
            always_train=not has_same_settings,
            force=self.force,
        )
        with train.start_run_context(
            config, plan, items, item_plan, registry.get_path("work", record["work"]), directory, self.inputs.demo
        ) as context:
            result = candidate.Candidate(context, registry, options).create_version()
        record["data"] |= result.data | {"last_time": _format_timestamp(result.data["newest"] / 1e9)}
        if result.trained:
            tracking.log_run(config, train.write_run_outputs(context, result.trained, directory, started), directory)
        return self._finalize_version(result.verdict, result.fields), True

    def _has_parent_erased_users(self) -> bool:
        """A warm start from such a version would keep the erased users' contribution to the weights."""
        return self.registry.open_version(self._get_parent_field("version")).has_erased_users

    def _get_parent_field(self, key: str) -> Any:
        assert self.parent
        return self.parent[key]

    def _finalize_version(self, verdict: GateVerdict, fields: VersionRecord) -> VersionRecord:
        self.run_lock.verify_ownership()
        version = self.version or self.registry.claim_version(work="")
        details = {"created": _format_timestamp(time.time()), **asdict(verdict), **fields}
        return self.registry.finalize_version(version, self.record | details)


def _check_replacement(registry: ModelRegistry, current: VersionRecord | None, model: str, demo: bool) -> None:
    if current and demo and not current["demo"]:
        raise InputError(f"{registry.uri} holds a real model, which one of demo data cannot replace; pass --events URI")
    if current and get_model_spec(current["model"]).task != get_model_spec(model).task:
        raise InputError(
            f"{registry.uri} holds {current['model']}, which is for a different task than {model}; use two registries"
        )


def _format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")

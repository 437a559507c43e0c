"""The promotion gate, which turns failed checks into a verdict. The checks are in the `gate_*` modules."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from distrec.artifacts.registry import PASSED, REFUSED, VersionRecord
from distrec.data.schema.columns import DAY

# A difference from the current version's input that persists for this many nights is accepted as the new normal.
MAX_REFUSED_NIGHTS = 7
# A run counts as another night if the watermark has advanced by this much, so retries and hourly runs do not.
MIN_NIGHT_INTERVAL = DAY * 3 // 4


@dataclass(frozen=True)
class GateVerdict:
    """The fields `verdict`, `reason` and `gate` of `version.json`. `gate` holds the measurements."""

    verdict: str
    reason: str
    gate: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FailedCheck:
    """A reason not to promote.

    Attributes:
        key: Identifies the same failure in consecutive runs.
        reason: The message for the operator.
        max_nights: The consecutive nights on which it may block promotion. None blocks for as long as it fails.
        verdict: `refused` or `undecided`.
    """

    key: str
    reason: str
    max_nights: int | None = None
    verdict: str = REFUSED


class PromotionGate:
    """Collects one run's failed checks.

    Args:
        previous_record: The newest record with a verdict, from which the count of consecutive failures continues.
        watermark: The watermark of this run's events.
        force: Whether to pass in spite of failed checks.
    """

    def __init__(self, previous_record: VersionRecord | None, watermark: int, force: bool) -> None:
        self.watermark, self.force = watermark, force
        self.measurements: dict[str, Any] = {}
        self._previous_failures = previous_record["gate"].get("failures", {}) if previous_record else {}
        self._failures: dict[str, dict[str, int]] = {}
        self._blocking: list[FailedCheck] = []
        self._waived: list[str] = []

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocking)

    def add_failures(self, failed_checks: Iterable[FailedCheck]) -> None:
        for check in failed_checks:
            failure = self._previous_failures.get(check.key, {"nights": 1, "watermark": self.watermark})
            if self.watermark - failure["watermark"] >= MIN_NIGHT_INTERVAL:
                failure = {"nights": failure["nights"] + 1, "watermark": self.watermark}
            self._failures[check.key] = failure
            if self.force:
                self._waived.append(f"forced although {check.reason}")
            elif check.max_nights is not None and failure["nights"] > check.max_nights:
                self._waived.append(f"accepted on night {failure['nights']} that {check.reason}")
            else:
                self._blocking.append(check)

    def create_verdict(self, passed_reason: str = "") -> GateVerdict:
        measurements = self.measurements | ({"failures": self._failures} if self._failures else {})
        if not self._blocking:
            return GateVerdict(PASSED, "; ".join(filter(None, [passed_reason, *self._waived])), measurements)
        check = min(self._blocking, key=lambda each: each.verdict != REFUSED)
        return GateVerdict(check.verdict, check.reason, measurements)

"""The settings that `distrec tune` searches, and their ranges."""

from dataclasses import dataclass
from typing import Any, get_args

from distrec.config.resolve import iter_fields, parse_assignments, resolve_model_spec
from distrec.config.variants import check_no_shared_keys
from distrec.core.errors import InputError
from distrec.tasks.model_registry import Settings


@dataclass(frozen=True)
class SearchRange:
    """A range of integers if the bounds are integers. One that spans a factor of 10 is sampled on a log scale."""

    low: float
    high: float

    @property
    def is_log(self) -> bool:
        return 0 < 10 * self.low <= self.high


SearchSpace = dict[str, SearchRange | list[str]]


def parse_search_space(model: str, texts: list[str], fixed: Settings) -> SearchSpace:
    """Parse `KEY=LOW..HIGH` and `KEY=A,B,C`. Without `texts`, return the default space minus the keys in `fixed`."""
    spec = resolve_model_spec(model)
    assignments = parse_assignments(texts or spec.search_space or spec.task.search_space)
    check_no_shared_keys("--space", assignments)
    space = {key: _parse_values(key, str(text)) for key, text in assignments.items() if texts or key not in fixed}
    if not space:
        raise InputError("all settings of the default search space are fixed; select others with --space")
    return space


def list_boundary_settings(space: SearchSpace) -> list[Settings]:
    """Return one setting per bound or choice of `space`, for validation before the first trial."""
    return [
        {key: value}
        for key, values in space.items()
        for value in ((values.low, values.high) if isinstance(values, SearchRange) else values)
    ]


def _parse_values(key: str, text: str) -> SearchRange | list[str]:
    if ".." not in text:
        return [value.strip() for value in text.split(",")]
    fields = dict(iter_fields())
    number_type: Any = int if key in fields and _is_integer(fields[key].annotation) else float
    try:
        low, high = map(number_type, text.split(".."))
    except ValueError:
        low = high = 0
    if not low < high:
        kind = "integers" if number_type is int else "numbers"
        raise InputError(f"--space {key}={text}: expected LOW..HIGH, two {kind} with LOW < HIGH")
    return SearchRange(low, high)


def _is_integer(annotation: Any) -> bool:
    return annotation is int or any(map(_is_integer, get_args(annotation)))

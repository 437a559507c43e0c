"""The entries of a comparison: `MODEL`, or `MODEL:change,change` with ablations or `KEY=VALUE` settings."""

from distrec.config.resolve import parse_assignments, resolve_model_spec
from distrec.core.errors import InputError
from distrec.tasks.model_registry import Settings

# These determine which rows are evaluated, how and where, so they must be equal in all entries.
SHARED_SECTIONS = (
    *("data", "split", "events", "columns", "read", "rating", "exclude_seen"),
    *("seed", "engine", "workers", "device", "ray"),
)


def parse_variant(entry: str) -> tuple[str, Settings]:
    """Return the model name of `entry` and the settings that it overrides."""
    model, _, changes = entry.partition(":")
    ablations = resolve_model_spec(model).ablations
    settings: Settings = {}
    for change in filter(None, changes.split(",")):
        if "=" not in change and change not in ablations:
            choices = f"one of {', '.join(ablations)}, or " if ablations else ""
            raise InputError(f"{entry}: unknown ablation '{change}'; expected {choices}KEY=VALUE")
        settings |= ablations.get(change) or parse_assignments([change])
    check_no_shared_keys(entry, settings)
    return model, settings


def check_no_shared_keys(location: str, settings: Settings) -> None:
    for key in settings:
        if key.partition(".")[0] in SHARED_SECTIONS:
            raise InputError(f"{location}: {key} must be the same in every run, so give it with --set")


def expand_variants(entries: list[str], ablations: bool) -> list[str]:
    """Return the distinct `entries`. With `ablations`, each is followed by all ablations of its model."""
    specs = {entry: resolve_model_spec(entry.partition(":")[0]) for entry in entries}
    task_name = specs[entries[0]].task.name
    expanded = []
    for entry, spec in specs.items():
        if spec.task.name != task_name:
            raise InputError(f"{spec.name} is not a {task_name} model, so it cannot be compared with {entries[0]}")
        expanded.append(entry)
        if ablations:
            separator = "," if ":" in entry else ":"
            expanded += [f"{entry}{separator}{name}" for name in spec.ablations]
    return list(dict.fromkeys(expanded))

"""`distrec models` and `distrec forget`."""

import json
from typing import Annotated, Any

import typer

from distrec.cli import options, tables

RegistryUri = Annotated[str, typer.Argument(metavar="REGISTRY", help="The directory that `distrec retrain` writes to.")]


def list_versions(
    registry: RegistryUri, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """List the versions, with the gate's verdict on each."""
    import pyarrow as pa

    from distrec.artifacts.registry import ModelRegistry
    from distrec.workflows import promotion

    listing = promotion.describe_versions(ModelRegistry.open(registry))
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    if listing["versions"]:
        tables.print_tables([pa.Table.from_pylist([_format_version_row(record) for record in listing["versions"]])])
    print(f"Current: {listing['current'] or 'none'}{'; automatic promotion is on hold' * listing['held']}")


def promote_version(
    registry: RegistryUri,
    version: Annotated[str, typer.Argument(help="As `distrec models list` names it.")],
    only_from: Annotated[
        str | None, typer.Option("--from", metavar="VERSION", help="Fail unless this one is current.")
    ] = None,
) -> None:
    """Make a version current, whatever the gate said."""
    from distrec.artifacts.registry import ModelRegistry
    from distrec.workflows import promotion

    promotion.promote_version(ModelRegistry.open(registry), version, only_from)
    print(f"{version} is current")


def roll_back_version(registry: RegistryUri) -> None:
    """Return to the version before, and hold automatic promotion."""
    from distrec.artifacts.registry import ModelRegistry
    from distrec.workflows import promotion

    version = promotion.roll_back_version(ModelRegistry.open(registry))
    print(f"{version} is current; promotion is on hold until `distrec models release`")


def release_hold(registry: RegistryUri) -> None:
    """Resume automatic promotion after a rollback."""
    from distrec.artifacts.registry import ModelRegistry
    from distrec.workflows import promotion

    print("The hold is ended" if promotion.release_hold(ModelRegistry.open(registry)) else "There was no hold")


def forget_users(
    registry: RegistryUri,
    users: Annotated[str, typer.Option(metavar="URI", help="A file with a user_id column.")],
    sets: options.Sets = None,
) -> None:
    """Erase users from a registry. They stay out of later versions too. --set takes columns.* and read.*."""
    from distrec.artifacts import forgetting
    from distrec.artifacts.registry import ModelRegistry
    from distrec.core import telemetry
    from distrec.data import sources

    user_ids = sources.read_users(users, options.resolve_reader_config(sets, "forget"))
    with telemetry.log_to_stderr():
        found_count = forgetting.forget_users(ModelRegistry.open(registry), user_ids)
    print(f"Users forgotten: {len(user_ids):,}; in a stored version: {found_count:,}")


def _format_version_row(record: dict[str, Any]) -> dict[str, Any]:
    start = "warm" if record["warm_starts"] else "cold"
    return {
        "version": record["version"],
        "state": "current" if record["current"] else "promoted" if record["promoted"] else "",
        "created": record["created"],
        "model": record["model"] + " (demo)" * record["demo"],
        "trained": start if record["has_model"] else "",
        "events": record["data"].get("events"),
        "verdict": record["verdict"],
        "reason": record["reason"],
    }

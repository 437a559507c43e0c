"""Promotion and rollback. The pointer only moves to a model that has been loaded and verified."""

from dataclasses import replace
from typing import Any

from distrec.artifacts.registry import ModelRegistry, RegistryPointer
from distrec.core.errors import DistrecError, InputError


def describe_versions(registry: ModelRegistry) -> dict[str, Any]:
    pointer = registry.read_pointer()
    versions = [
        record | {"current": record["version"] == pointer.version, "promoted": record["version"] in pointer.promoted}
        for record in registry.read_records()
    ]
    return {"current": pointer.version, "held": pointer.held, "versions": versions}


def promote_version(registry: ModelRegistry, version: str, expected_current: str | None = None) -> None:
    """Make `version` current regardless of its verdict, if `expected_current` is None or current. A hold remains."""

    def move_pointer(pointer: RegistryPointer) -> RegistryPointer:
        if expected_current is not None and pointer.version != expected_current:
            raise DistrecError(f"{registry.uri}: the current version is {pointer.version}, and not {expected_current}")
        _check_demo(registry, version, pointer)
        return pointer.with_current_version(version)

    # The lock keeps retention from deleting the version between its verification and the pointer update.
    with registry.hold_update_lock():
        verify_version(registry, version)
        registry.update_pointer(move_pointer)


def promote_if_unchanged(registry: ModelRegistry, version: str, parent: str | None) -> bool:
    """Make `version` current, unless promotion is on hold or `parent` is no longer current. Return whether it was."""

    def move_pointer(pointer: RegistryPointer) -> RegistryPointer | None:
        return None if pointer.held or pointer.version != parent else pointer.with_current_version(version)

    return registry.update_pointer(move_pointer) is not None


def roll_back_version(registry: ModelRegistry) -> str:
    """Make the newest earlier version that loads current, hold automatic promotion, and return the version."""

    def move_pointer(pointer: RegistryPointer) -> RegistryPointer:
        errors = []
        for index in reversed(range(len(pointer.history) - 1)):
            try:
                if registry.read_record(pointer.history[index]):
                    _check_demo(registry, pointer.history[index], pointer)
                    verify_version(registry, pointer.history[index])
                    return replace(pointer, history=pointer.history[: index + 1], held=True)
            except InputError as error:
                errors.append(f"; {error}")
        raise InputError(f"{registry.uri}: there is no earlier version to return to{''.join(errors[:1])}")

    with registry.hold_update_lock():
        pointer = registry.update_pointer(move_pointer)
    assert pointer and pointer.version
    return pointer.version


def release_hold(registry: ModelRegistry) -> bool:
    """Resume automatic promotion, and return whether it was on hold."""
    return registry.update_pointer(lambda pointer: replace(pointer, held=False) if pointer.held else None) is not None


def verify_version(registry: ModelRegistry, version: str) -> None:
    from distrec.tasks.loading import load_and_verify_model

    record = registry.read_record(version)
    if record is None:
        known = ", ".join(each["version"] for each in registry.read_records() if each["has_model"]) or "none"
        raise InputError(f"{registry.uri}: no version {version}; those with a model are {known}")
    if not record["has_model"]:
        raise InputError(f"{registry.uri}: {version} has no model: {record['reason']}")
    load_and_verify_model(registry.open_version(version), "cpu")


def _check_demo(registry: ModelRegistry, version: str, pointer: RegistryPointer) -> None:
    new, old = (registry.read_record(name or "") for name in (version, pointer.version))
    if new and old and new["demo"] and not old["demo"]:
        raise InputError(f"{registry.uri}: {version} was trained on demo data, and cannot replace a real model")

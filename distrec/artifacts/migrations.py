"""Migrations, which present a model of an earlier format as one of the current format.

They run in memory when the model is loaded, and never change its files. Each task keeps a list of its migrations.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distrec.artifacts.model_artifact import FORMAT_VERSION, MANIFEST_FILE, ModelArtifact


@dataclass(frozen=True)
class Migration:
    """The conversion of one kind of file from format `from_version` to the next.

    Attributes:
        from_version: Applies to models that were stored in this format or an earlier one.
        file_pattern: `manifest.json`, or a glob over the manifest's file names, such as `users/*`.
        convert: Takes the content and the artifact, and returns the new content. The content is the manifest, named
            arrays or a table. The artifact has had all earlier migrations in the list, and no later one.
    """

    from_version: int
    file_pattern: str
    convert: Callable[[Any, ModelArtifact], Any]


def migrate_artifact(artifact: ModelArtifact, migrations: Iterable[Migration]) -> ModelArtifact:
    """Return `artifact` in the current format, after `migrations` in order. A current one is returned as it is."""
    stored_version = artifact.manifest["format"]
    if stored_version == FORMAT_VERSION:
        return artifact
    for migration in migrations:
        if migration.from_version < stored_version:
            continue
        if migration.file_pattern == MANIFEST_FILE:
            artifact = replace(artifact, manifest=migration.convert(deepcopy(artifact.manifest), artifact))
        else:
            converter = (migration.file_pattern, partial(_convert_content, migration, artifact))
            artifact = replace(artifact, converters=(*artifact.converters, converter))
    return replace(artifact, manifest=artifact.manifest | {"format": FORMAT_VERSION})


def _convert_content(migration: Migration, artifact: ModelArtifact, content: Any) -> Any:
    return migration.convert(content, artifact)

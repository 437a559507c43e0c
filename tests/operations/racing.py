"""A separate module, so that the racing processes need not import PyTorch."""

import os

from distrec.artifacts.registry import ModelRegistry
from distrec.workflows.promotion import promote_if_unchanged


def claim_and_promote(uri, parent, barrier, environment):
    os.environ.update(environment)
    registry = ModelRegistry(uri)
    barrier.wait()
    version = registry.claim_version()
    barrier.wait()
    return version, promote_if_unchanged(registry, version, parent)

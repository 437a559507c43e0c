"""Select an executor and start it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from distrec.config.run import Config
from distrec.core.errors import InputError

if TYPE_CHECKING:
    from distrec.runtime.executor import Executor

# The local executor's peak memory is at most about this many times the input's size.
PEAK_MEMORY_PER_INPUT_BYTE = 12


@contextlib.contextmanager
def start_executor(
    config: Config, input_bytes: int, input_uris: list[str], output_uris: list[str]
) -> Iterator[Executor]:
    """Start the executor that `config.engine` selects.

    Args:
        config: The run's configuration.
        input_bytes: The size of the input, from which `engine=auto` estimates the memory requirement.
        input_uris: The files that tasks will read.
        output_uris: The directories that tasks will write to.
    """
    if config.engine == "local" and config.workers > 1:
        raise InputError(f"engine=local is one process; workers={config.workers} needs engine=ray or engine=auto")
    if should_run_locally(config, input_bytes):
        from distrec.runtime.local import LocalExecutor

        yield LocalExecutor(config.device)
        return
    from distrec.runtime.ray.cluster import connect_to_ray

    with connect_to_ray(config, input_uris, output_uris) as executor:
        yield executor


def should_run_locally(config: Config, input_bytes: int) -> bool:
    fits_locally = (
        config.workers == 1
        and not config.ray.address
        and input_bytes * PEAK_MEMORY_PER_INPUT_BYTE < _get_memory_limit()
    )
    return config.engine == "local" or (config.engine == "auto" and fits_locally)


def _get_memory_limit() -> int:
    """Return the smaller of the physical memory and the cgroup limit, in bytes."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total

"""Checks of an installation. Each has its own imports, so that a broken library fails only one check."""

import os
import platform
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from typing import Any

from distrec.config.run import Config
from distrec.core.errors import DistrecError

REPORTED_PACKAGES = ("torch", "ray", "deepspeed", "pyarrow", "numba", "s3fs")


@dataclass(frozen=True)
class CheckResult:
    name: str
    detail: str
    fix: str | None = None
    exit_code: int = 0


class _CheckError(DistrecError):
    """A failure whose `fix` overrides the default fix of its check."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.fix = fix


def run_checks(config: Config, stores: list[str], start_ray: bool) -> Iterator[CheckResult]:
    yield _run_check("versions", _check_versions, "install distrec with pip, in a new virtual environment")
    yield _run_check("devices", partial(_check_devices, config), _format_reinstall_hint("torch"))
    yield _run_check("numba", _check_numba, _format_reinstall_hint("numba"))
    yield _run_check("ray", lambda: _import_ray_health().check_ray_import(), _format_reinstall_hint("ray"))
    yield _run_check(
        "deepspeed", lambda: _import_ray_health().check_deepspeed_import(), _format_reinstall_hint("deepspeed")
    )
    if start_ray:
        fix = "check ray.address or RAY_ADDRESS, and that every node has this distrec; engine=local needs no Ray"
        yield _run_check(
            "cluster", lambda: _import_ray_health().check_cluster_training(config, stores, _check_store), fix
        )
    for uri in stores:
        fix = "name a directory, or a bucket that exists, in which you may list, read, write and delete"
        yield _run_check("store", partial(_check_store, uri), fix)


def _run_check(name: str, check: Callable[[], str], fix: str) -> CheckResult:
    try:
        return CheckResult(name, check())
    except DistrecError as error:
        return CheckResult(name, str(error), getattr(error, "fix", fix), error.exit_code)
    except Exception as error:
        return CheckResult(name, f"{type(error).__name__}: {error}".strip().splitlines()[0], fix, 1)


def _import_ray_health() -> Any:
    return import_module("distrec.runtime.ray.health")


def _format_reinstall_hint(name: str) -> str:
    version = _get_installed_version(name) or "*"
    return f"reinstall the library that the error names: pip install --force-reinstall {name}=={version}"


def _get_installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _check_versions() -> str:
    from packaging.requirements import Requirement

    unmet = {}
    for requirement in map(Requirement, metadata.requires("distrec") or []):
        version = _get_installed_version(requirement.name)
        if not requirement.marker and not (version and requirement.specifier.contains(version, prereleases=True)):
            unmet[f"'{requirement}'"] = f"{requirement.name} is {version or 'missing'}"
    if unmet:
        raise _CheckError(", ".join(unmet.values()), f"pip install {' '.join(unmet)}")
    versions = (f"{name} {_get_installed_version(name)}" for name in ("distrec", *REPORTED_PACKAGES))
    return f"Python {platform.python_version()}, {', '.join(versions)}"


def _check_devices(config: Config) -> str:
    import torch

    from distrec.core.devices import choose_device, get_compute_dtype

    if config.device == "cuda" and not torch.cuda.is_available():
        fix = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
        raise _CheckError(f"device=cuda, but torch {torch.__version__} finds no GPU", f"{fix}, or --set device=cpu")
    device = choose_device(config.device)
    compute_dtype = get_compute_dtype(device, config.precision)
    ones = torch.ones(2, 2, device=device, dtype=compute_dtype)
    if (ones @ ones).sum().item() != 8:
        raise DistrecError(f"a matrix product on {device} is wrong")
    if device.type == "cuda" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        raise _CheckError("Triton needs a C compiler for the GPU kernels, and none is on the PATH", "install gcc")
    gpus = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "no GPU"
    if not torch.version.cuda and shutil.which("nvidia-smi"):
        gpus += " (there is an NVIDIA driver, but this torch is not a CUDA build)"
    return f"{os.cpu_count()} cores, {gpus}; trains on {device} in {str(compute_dtype).removeprefix('torch.')}"


def _check_numba() -> str:
    import pyarrow as pa

    from distrec.data import ids

    ids.hash_ids(pa.array(["a"]))
    return "compiles and runs"


def _check_store(uri: str) -> str:
    from distrec.core import storage

    uri = storage.resolve_uri(uri)
    directory = uri
    # For a directory that does not exist, check its nearest existing ancestor, so that none is created.
    while storage.is_local(directory) and not os.path.lexists(directory):
        directory = os.path.dirname(directory)
    probe = storage.join(directory, f".distrec-doctor-{uuid.uuid4().hex}")
    with storage.translate_errors(directory):
        storage.get_filesystem(directory).find(probe)
    storage.write_bytes(probe, b"probe")
    try:
        if storage.read_bytes(probe) != b"probe":
            raise DistrecError(f"{uri}: a file reads back differently from how it was written")
    finally:
        storage.delete_path(probe)
    return f"{uri} can be listed, written, read and deleted from"

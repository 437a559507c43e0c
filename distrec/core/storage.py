"""Bytes, JSON and Parquet at a URI: a local path or `s3://`."""

import errno
import fcntl
import itertools
import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from distrec.core.errors import InputError

S3 = "s3://"
# The name of a table in an Iceberg catalog, which is valid only as an input.
ICEBERG = "iceberg://"
KEYS_PER_DELETE = 1000
_PARTIAL_FILE_PATTERN = re.compile(r"\..+\.[0-9a-f]{32}\.partial")

WRONG_CREDENTIALS = "the store refused the credentials: check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the region"
NO_CREDENTIALS = "no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
UNREACHABLE = "the store cannot be reached: check AWS_ENDPOINT_URL and the network"
CONNECTION_LOST = "the store stopped answering: check it and the network"
# By S3 error code or exception class. The store's own message is never shown, as it can quote a key or a signature.
ERROR_CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "InvalidBucketName": "that is not a valid bucket name",
    "ParamValidationError": "that is not a valid bucket name",
    "InvalidAccessKeyId": WRONG_CREDENTIALS,
    "SignatureDoesNotMatch": WRONG_CREDENTIALS,
    "InvalidToken": WRONG_CREDENTIALS,
    "ExpiredToken": "the credentials have expired",
    "403": "access was denied: check the credentials and their permissions",
    "NoCredentialsError": NO_CREDENTIALS,
    "PartialCredentialsError": NO_CREDENTIALS,
    "ProfileNotFound": "the profile that AWS_PROFILE names does not exist",
    "EndpointConnectionError": UNREACHABLE,
    "ConnectTimeoutError": UNREACHABLE,
    "ProxyConnectionError": UNREACHABLE,
    "ConnectionClosedError": CONNECTION_LOST,
    "ReadTimeoutError": CONNECTION_LOST,
    "AioReadTimeoutError": CONNECTION_LOST,
    "HTTPClientError": CONNECTION_LOST,
    "IncompleteReadError": CONNECTION_LOST,
    "ResponseStreamingError": CONNECTION_LOST,
    "ClientPayloadError": CONNECTION_LOST,
    "SSLError": "the store's TLS certificate was refused: check AWS_ENDPOINT_URL and AWS_CA_BUNDLE",
    "PermissionError": "permission denied",
    "FileNotFoundError": "no such file or directory",
    "NotADirectoryError": "a part of the path is a file, not a directory",
    "FileExistsError": "a part of the path is a file, not a directory",
    "IsADirectoryError": "it is a directory, not a file",
    "EROFS": "the file system is read-only",
    "ENOSPC": "the disk is full",
    "ENAMETOOLONG": "the name is too long",
}


def is_local(uri: str) -> bool:
    return not uri.startswith(S3)


def resolve_uri(uri: str | os.PathLike[str]) -> str:
    """Return the absolute form of `uri`, which does not depend on the working directory."""
    uri = os.fspath(uri)
    if uri.startswith(S3):
        if not (bucket := uri.split("/")[2]):
            raise InputError(f"{uri} names no bucket")
        if "@" in bucket:
            raise InputError(f"an s3:// URI cannot hold credentials; {NO_CREDENTIALS.partition(': ')[2]}")
        return uri.rstrip("/")
    if uri.startswith(ICEBERG):
        return uri
    uri = uri.removeprefix("file://")
    if "://" in uri:
        raise InputError(f"{uri.partition('://')[0]}:// is not supported: give a local path or an s3:// URI")
    return os.path.abspath(os.path.expanduser(uri))


def join(uri: str, *names: str) -> str:
    return posixpath.join(uri, *names)


def get_filesystem(uri: str) -> fsspec.AbstractFileSystem:
    if uri.startswith(ICEBERG):
        raise InputError(f"{uri}: {ICEBERG} names a table to read; give a local path or an s3:// URI")
    if is_local(uri):
        return fsspec.filesystem("file", auto_mkdir=True)
    from distrec.core.s3 import RetryingS3FileSystem

    return RetryingS3FileSystem()


def _get_error_response(error: BaseException) -> dict[str, Any]:
    """Return the S3 response, which is on the botocore error that s3fs wraps in an OSError."""
    response = getattr(error.__cause__ or error, "response", None)
    return response if isinstance(response, dict) else {}


def _get_error_code(error: BaseException) -> str | None:
    return _get_error_response(error).get("Error", {}).get("Code")


def _get_error_cause(error: BaseException) -> str | None:
    status = _get_error_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if status >= 500 or status in (408, 429):
        return f"the store keeps failing with HTTP status {status}: check it, and try again later"
    keys = (_get_error_code(error), type(error).__name__, errno.errorcode.get(getattr(error, "errno", None) or 0))
    return next((ERROR_CAUSES[key] for key in keys if key in ERROR_CAUSES), None)


@contextmanager
def translate_errors(uri: str) -> Iterator[None]:
    """Translate a storage error in `ERROR_CAUSES` into an InputError that names `uri` and the cause."""
    try:
        yield
    except Exception as error:
        if cause := _get_error_cause(error):
            raise InputError(f"{uri}: {cause}") from None
        raise


@contextmanager
def _suppress_not_found(uri: str) -> Iterator[None]:
    with translate_errors(uri), suppress(FileNotFoundError, NotADirectoryError):
        yield


def _get_info(uri: str) -> dict[str, Any] | None:
    with _suppress_not_found(uri):
        return get_filesystem(uri).info(uri)
    return None


def exists(uri: str) -> bool:
    """Return whether `uri` exists. Unlike fsspec's `exists`, this propagates errors and KeyboardInterrupt."""
    return _get_info(uri) is not None


def get_revision(uri: str) -> object:
    """Return a value that changes whenever the file does, or None if it does not exist."""
    info = _get_info(uri)
    return info and (info.get("ETag") or (info["ino"], info["mtime"]))


def list_names(uri: str) -> list[str]:
    """Return the sorted names of a directory's entries, or an empty list if it does not exist."""
    with _suppress_not_found(uri):
        # A store's console creates a directory as an empty object whose name ends in a slash.
        return sorted(filter(None, map(posixpath.basename, get_filesystem(uri).ls(uri, detail=False))))
    return []


def list_modification_times(uri: str) -> dict[str, float]:
    """Return the Unix modification time of each file under the directory `uri`, by relative path."""
    directory = f"{uri.removeprefix(S3)}/"
    with _suppress_not_found(uri):
        return {
            path.removeprefix(directory): info["mtime"] if is_local(uri) else info["LastModified"].timestamp()
            for path, info in get_filesystem(uri).find(uri, detail=True).items()
            if path.startswith(directory)
        }
    return {}


def read_bytes(uri: str) -> bytes:
    with translate_errors(uri):
        return get_filesystem(uri).cat_file(uri)


def read_if_exists(uri: str) -> bytes | None:
    """Read a small file in one request, which cannot race with its deletion. Return None if it does not exist."""
    with _suppress_not_found(uri):
        return get_filesystem(uri).cat_file(uri, max_concurrency=1)
    return None


@contextmanager
def open_atomic_writer(uri: str) -> Iterator[BinaryIO]:
    """Open `uri` for writing. Its content is replaced atomically when the block succeeds."""
    with translate_errors(uri):
        if is_local(uri):
            directory, name = os.path.split(uri)
            partial = join(directory, f".{name[:100]}.{uuid.uuid4().hex}.partial")
            try:
                with get_filesystem(uri).open(partial, "wb") as file:
                    yield file
                os.replace(partial, uri)
            finally:
                with suppress(OSError):
                    os.remove(partial)
        else:
            file = get_filesystem(uri).open(uri, "wb")
            try:
                yield file
                file.close()
            except BaseException:
                file.closed = True  # Closing it, as the garbage collector would, stores what was written so far.
                with suppress(Exception):
                    file.discard()
                raise


def write_bytes(uri: str, data: bytes) -> None:
    with open_atomic_writer(uri) as file:
        file.write(data)


def compare_and_swap(uri: str, expected: bytes | None, data: bytes) -> bool:
    """Write `data` only if the file contains `expected`, or is absent if that is None. Return whether it was written.

    `data` must be unique to the writer and not empty: MinIO ignores the condition on an empty object.
    """
    filesystem = get_filesystem(uri)
    with translate_errors(uri):
        if is_local(uri):
            directory, name = os.path.split(uri)
            with filesystem.open(join(directory, f".{name}.lock"), "ab") as lock:
                fcntl.flock(lock.fileno(), fcntl.LOCK_EX)
                if read_if_exists(uri) != expected:
                    return False
                with open_atomic_writer(uri) as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                return True
        condition = {"IfNoneMatch": "*"} if expected is None else {"IfMatch": get_revision(uri)}
        if expected is not None and read_if_exists(uri) != expected:
            return False
        try:
            filesystem.pipe_file(uri, data, **condition)
        except OSError as error:
            if _get_error_code(error) not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise
            # A write whose response was lost is retried, and then conflicts with its own first attempt.
            return read_if_exists(uri) == data
        return True


def fsync_path(uri: str) -> None:
    """Flush a local file, or all files under a local directory, to disk."""
    for path in get_filesystem(uri).find(uri) if is_local(uri) else ():
        with translate_errors(path), open(path, "rb") as file:
            os.fsync(file.fileno())


def read_json(uri: str) -> Any:
    return json.loads(read_bytes(uri))


def write_json(uri: str, value: Any) -> None:
    write_bytes(uri, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def serialize_table(table: pa.Table, use_dictionary: bool | list[str] = True) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=use_dictionary)
    return sink.getvalue().to_pybytes()


def read_table(uri: str, columns: list[str] | None = None) -> pa.Table:
    with translate_errors(uri), get_filesystem(uri).open(uri) as file:
        return pq.ParquetFile(file).read(columns)


def write_table(uri: str, table: pa.Table) -> None:
    write_bytes(uri, serialize_table(table))


def delete_path(uri: str) -> None:
    """Delete a file or a directory tree, if it exists."""
    filesystem = get_filesystem(uri)
    with _suppress_not_found(uri):
        if is_local(uri):
            if os.path.lexists(uri):
                filesystem.rm(uri, recursive=True)
            return
        # s3fs's `rm` treats a name with brackets as a glob, and ignores per-key errors.
        bucket = uri.split("/")[2]
        for paths in itertools.batched(filesystem.find(uri), KEYS_PER_DELETE, strict=False):
            keys = [{"Key": path.partition("/")[2]} for path in paths]
            response = filesystem.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": keys, "Quiet": True})
            if errors := response.get("Errors"):
                raise InputError(f"{S3}{bucket}/{errors[0]['Key']}: the store did not delete it ({errors[0]['Code']})")


def delete_partial_files(directory: str) -> None:
    """Delete the temporary files that a killed `open_atomic_writer` left directly in `directory`."""
    if is_local(directory):
        for name in filter(_PARTIAL_FILE_PATTERN.fullmatch, list_names(directory)):
            delete_path(join(directory, name))


def delete_empty_directory(uri: str) -> None:
    if is_local(uri):
        with suppress(OSError):
            os.rmdir(uri)


def move_path(source: str, target: str) -> None:
    """Move a file or a directory tree, if it exists, to an unused `target` in the same store."""
    filesystem = get_filesystem(source)
    with translate_errors(target):
        if not is_local(source):
            for path in filesystem.find(source):
                filesystem.cp_file(path, target + path.removeprefix(source.removeprefix(S3)))
            delete_path(source)
        elif exists(source):
            filesystem.mv(source, target)

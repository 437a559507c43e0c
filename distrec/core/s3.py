"""An s3fs filesystem with one retry policy for every request.

botocore's retries have a quota that an outage exhausts, and those of s3fs multiply with them. Neither covers a per-key
error in a `DeleteObjects` response. So both are turned off, and `_call_s3`, which every operation uses, retries.
"""

import asyncio
import io
import itertools
import random
import time
from typing import Any

import botocore.exceptions
import s3fs
from fsspec.asyn import sync_wrapper
from s3fs.core import S3_RETRYABLE_ERRORS

RETRY_TIMEOUT_SECONDS = 60.0
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 10.0
# Also the limit for an endpoint that has never accepted a connection, which is most likely misconfigured.
MIN_ATTEMPTS = 3

_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_TRANSIENT_CODES = frozenset(
    {
        "InternalError",
        "OperationAborted",
        "RequestTimeout",
        "ServiceUnavailable",
        "SlowDown",
        "XAmzContentSHA256Mismatch",
    }
)


class RetryingS3FileSystem(s3fs.S3FileSystem):
    """Retries transient errors with jittered exponential backoff.

    A request is retried for `RETRY_TIMEOUT_SECONDS`, or up to `AWS_MAX_ATTEMPTS` attempts if that is set.
    """

    retries = 1

    def __init__(self) -> None:
        # Other processes write to the same store, so a cached listing would be stale.
        super().__init__(
            use_listings_cache=False, config_kwargs={"connect_timeout": 3, "retries": {"total_max_attempts": 1}}
        )
        self._has_connected = False

    async def _call_s3(self, method: str, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
        backoff = INITIAL_BACKOFF_SECONDS
        for attempt in itertools.count(1):
            try:
                response = await self._send_request(method, *args, **kwargs)
            except Exception as error:
                self._has_connected |= not isinstance(error, botocore.exceptions.ConnectionError)
                if not _is_transient(error) or not self._can_retry(attempt, deadline):
                    raise
            else:
                self._has_connected = True
                # Deleting is idempotent, so the whole batch is sent again.
                has_key_errors = any(error["Code"] in _TRANSIENT_CODES for error in response.get("Errors", ()))
                if not has_key_errors or not self._can_retry(attempt, deadline):
                    return response
            await asyncio.sleep(random.uniform(backoff / 2, backoff))
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    call_s3 = sync_wrapper(_call_s3)

    async def _send_request(self, method: str, *args: Any, **kwargs: Any) -> Any:
        response = await super()._call_s3(method, *args, **kwargs)
        if method == "get_object":
            # Reading the body here makes a connection that drops in mid-transfer a failure of this attempt.
            stream = response["Body"]
            try:
                response["Body"] = _BufferedBody(await stream.read())
            finally:
                stream.close()
        return response

    def _can_retry(self, attempt: int, deadline: float) -> bool:
        if max_attempts := self.session.get_config_variable("max_attempts"):
            return attempt < max_attempts
        return attempt < MIN_ATTEMPTS or (self._has_connected and time.monotonic() < deadline)


class _BufferedBody:
    """The part of aiobotocore's `StreamingBody` that s3fs uses, over bytes that have been received."""

    def __init__(self, data: bytes) -> None:
        self._stream = io.BytesIO(data)

    async def read(self, size: int | None = None) -> bytes:
        return self._stream.read(size)

    def close(self) -> None:
        self._stream.close()


def _is_transient(error: Exception) -> bool:
    if isinstance(cause := error.__cause__, botocore.exceptions.ClientError):
        status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in _TRANSIENT_STATUSES or cause.response["Error"].get("Code") in _TRANSIENT_CODES
    network_errors = (
        *S3_RETRYABLE_ERRORS,
        botocore.exceptions.ConnectionError,
        botocore.exceptions.IncompleteReadError,
    )
    return isinstance(error, network_errors) and not isinstance(error, botocore.exceptions.SSLError)

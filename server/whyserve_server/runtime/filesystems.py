"""Opens fsspec URLs, and translates storage errors."""

import errno
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fsspec

from whyserve_server.errors import Exhausted, ServiceError, Unavailable

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_S3_RETRIES = {"mode": "standard", "total_max_attempts": _MAX_ATTEMPTS}
# The methods that gcsfs retries. The last one calls the others, and would multiply their attempts.
_GCS_ATTEMPTS = {"_request": _MAX_ATTEMPTS, "_get_file_request": _MAX_ATTEMPTS, "_get_file_concurrent": 1}
# Three attempts and their backoff end before a client's default deadline of 30 s.
_READ_SECONDS = 7
# A healthy store may allocate slowly: SeaweedFS needs 15 s for its first object.
WRITE_SECONDS = 30


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def _is_gcs(url: str) -> bool:
    return url.startswith(("gs://", "gcs://"))


def open_url(
    url: str, storage_options: Mapping[str, Any], timeout_seconds: int = _READ_SECONDS
) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return (file system, path) for `url`. `storage_options` are ignored for a local path."""
    options = dict(storage_options) if "://" in url else {}
    if is_s3(url):
        client_config = {"read_timeout": timeout_seconds, "retries": dict(_S3_RETRIES)}
        options["config_kwargs"] = client_config | options.get("config_kwargs", {})
    elif _is_gcs(url):
        from aiohttp import ClientTimeout  # Installed with gcsfs.

        _limit_gcs_attempts()
        # No total timeout, which would end a long download. `retry_timeout` is for the bucket layout lookup.
        timeout = ClientTimeout(sock_connect=timeout_seconds, sock_read=timeout_seconds)
        options = {"requests_timeout": timeout, "retry_timeout": timeout_seconds} | options
    filesystem, path = fsspec.url_to_fs(url, **options)
    if is_s3(url):
        filesystem.retries = 1  # s3fs would multiply botocore's attempts by up to 25.
    return filesystem, path


@functools.cache
def _limit_gcs_attempts() -> None:
    """gcsfs fixes 6 attempts in a decorator at import, and ignores its `retries` attribute after that."""
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import retry_request

    for name, attempt_count in _GCS_ATTEMPTS.items():
        method = retry_request(retries=attempt_count)(getattr(GCSFileSystem, name).__wrapped__)
        setattr(GCSFileSystem, name, method)


@contextmanager
def translate_store_errors() -> Iterator[None]:
    """Translate any error but FileNotFoundError to a `ServiceError`. Wrap only calls to the store."""
    try:
        yield
    except FileNotFoundError, MemoryError, ServiceError:
        raise
    except Exception as error:  # Each object store has its own exceptions.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Exhausted("DISK_FULL", "The server's disk is full. Nothing stored was lost.") from error
        raise make_store_error(error) from error


def make_store_error(error: Exception) -> Unavailable:
    description = getattr(error, "strerror", None) or str(error) or type(error).__name__
    cause = re.sub(r":? ?\S+://\S+", "", description).rstrip(".")  # A URL may contain a password.
    log.error("the store failed", extra={"fields": {"cause": cause}})
    return Unavailable("STORE_UNAVAILABLE", f"The store of data sets and results cannot be used: {cause}.")

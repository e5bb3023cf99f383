"""Files under one fsspec URL. An item counts once its manifest is written, which is always done last."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from whyserve_server.errors import Unavailable
from whyserve_server.runtime.filesystems import WRITE_SECONDS, is_s3, open_url, translate_store_errors, make_store_error

FORMAT = 1
TEXTS_FORMAT = 2
"""Of a data set of texts. All else stays in format 1, which every release reads."""
TEMPORARY_SUFFIX = r"(\.[0-9a-f]{32})?\.part"
"""How the name of a file ends while it is written."""
FALLBACK_SUFFIX = f".format-{FORMAT}"
"""Added to an item's name when its own is taken by something that cannot be read."""


class OpenFile:
    """Tells the store's faults from those of the code that reads or writes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        start = self._file.tell()
        # Over gigabytes a connection may well break once, and botocore does not retry an answer's body.
        with suppress(Unavailable), translate_store_errors():
            return self._file.read(size)
        with translate_store_errors():
            self._file.seek(start)
            return self._file.read(size)

    def write(self, content: bytes) -> None:
        with translate_store_errors():
            self._file.write(content)


class FileStore:
    """Names are relative to the root and made by the server, never taken from a request unchecked."""

    def __init__(self, url: str, storage_options: dict[str, Any] | None = None) -> None:
        self.url = url
        # Another replica may write at any time, so a cached listing would hide its files.
        options = (storage_options or {}) | {"use_listings_cache": False}
        self._fs, self._root = open_url(url, options)
        self._writing_fs, _ = open_url(url, options, WRITE_SECONDS)
        self.local_directory = Path(self._root) if isinstance(self._fs, LocalFileSystem) else None

    @contextmanager
    def open_file(self, name: str) -> Iterator[OpenFile]:
        with translate_store_errors():
            file = self._fs.open(self._get_path(name), "rb")
        with file:
            yield OpenFile(file)

    @translate_store_errors()
    def read_file(self, name: str) -> bytes:
        return self._fs.cat_file(self._get_path(name))

    @translate_store_errors()
    def has_file(self, name: str) -> bool:
        with suppress(FileNotFoundError):  # fsspec's own `exists` takes any fault for a no.
            return bool(self._fs.info(self._get_path(name)))
        return False

    @contextmanager
    def create_file(self, name: str) -> Iterator[OpenFile]:
        """A file to write. It appears whole, or else what had its name stays as it was."""
        path = self._get_path(name)
        # An object appears only when it is closed; a file needs a rename for that.
        is_object = self._fs.async_impl
        temporary_path = path if is_object else f"{path}.{uuid.uuid4().hex}.part"
        with translate_store_errors():
            if self.local_directory:
                self.local_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            file = self._writing_fs.open(temporary_path, "wb")
        try:
            yield OpenFile(file)
            with translate_store_errors():
                file.close()
                if not is_object:
                    self._fs.mv(temporary_path, path)
        except BaseException:
            with suppress(Exception):  # The first fault is the one to report. A sweep gets what is left.
                if is_object:
                    file.closed = True  # Closing would publish the part that was written.
                    file.discard()
                else:
                    self._fs.rm_file(temporary_path)
                    file.close()
            raise

    def write_file(self, name: str, content: bytes) -> None:
        with self.create_file(name) as file:
            file.write(content)

    def write_manifest(self, name: str, manifest: dict[str, Any]) -> None:
        self.write_file(name, json.dumps({"format": FORMAT, **manifest}).encode())

    def read_manifest(self, name: str, formats: tuple[int, ...] = (FORMAT,)) -> dict[str, Any] | None:
        """None if it is absent, damaged, another user's or of another format. So None does not mean free."""
        try:
            manifest = json.loads(self.read_file(name))
        except FileNotFoundError, ValueError:
            return None
        except Unavailable as error:
            if self.local_directory and isinstance(error.__cause__, PermissionError | IsADirectoryError):
                return None
            raise
        return manifest if isinstance(manifest, dict) and manifest.get("format") in formats else None

    @translate_store_errors()
    def list_sizes(self, directory: str, pattern: str = ".*") -> dict[str, int]:
        """The size in bytes of every file below a folder whose path from there matches, by name.

        The folder may have been someone's before it was the store's, so whatever deletes gives a pattern.
        """
        # Left to itself, fsspec shows a folder that it cannot read as empty.
        options = {"on_error": _raise_unless_absent} if self.local_directory else {}
        try:
            entries = self._fs.find(self._get_path(directory), detail=True, **options)
        except FileNotFoundError as error:  # The bucket itself.
            raise make_store_error(error) from error
        sizes = {
            path.removeprefix(self._get_path("")): info.get("size", 0)
            for path, info in entries.items()
            if not path.endswith("/")
        }
        return {name: size for name, size in sizes.items() if re.fullmatch(f"{directory}/{pattern}", name)}

    @translate_store_errors()
    def get_modified_time(self, name: str) -> float:
        """Seconds since 1970; infinity for a file that has gone."""
        try:
            return self._fs.modified(self._get_path(name)).timestamp()
        except FileNotFoundError:
            return float("inf")

    @translate_store_errors()
    def delete_file(self, name: str) -> None:
        """One file, which need not exist. Nothing deletes a folder whole, as it may hold anything."""
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._get_path(name))

    def remove_if_empty(self, directory: str) -> None:
        if self.local_directory:
            with suppress(OSError):
                (self.local_directory / directory).rmdir()

    @translate_store_errors()
    def abort_uploads(self, pattern: str, idle_since: float) -> None:
        """Ends the multipart uploads that killed writers left on S3, where no listing shows them."""
        if not is_s3(self.url):
            return
        bucket, _, prefix = self._get_path("").partition("/")
        # One page is enough: the next sweep gets the rest.
        page = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in page.get("Uploads", []):
            if re.fullmatch(f"{re.escape(prefix)}({pattern})", upload["Key"]):
                upload_key = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                with suppress(FileNotFoundError):  # It has just ended.
                    parts = self._fs.call_s3("list_parts", **upload_key).get("Parts", [])
                    times = [upload.get("Initiated"), *(part["LastModified"] for part in parts)]
                    if any(times) and max(filter(None, times)).timestamp() < idle_since:
                        self._fs.call_s3("abort_multipart_upload", **upload_key)

    def _get_path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error

"""A TF-Serving model root, ROOT/NAME/VERSION/, in a directory or at an fsspec URL."""

import hashlib
import os
import posixpath
import re
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from whyserve_server.classifier.config import FILE_NAME, ModelConfig, list_referenced_files, read_config
from whyserve_server.errors import Unavailable, UnusableModel
from whyserve_server.runtime.filesystems import open_url
from whyserve_server.serving.importable import (
    ImportableModel,
    find_importable_model,
    format_import_advice,
    recognize_file,
    suggest_model_name,
)
from whyserve_server.serving.model_config import VersionPolicy

FileSnapshot = dict[str, Hashable]
"""Maps each file of a version, by its path in the root, to metadata that changes with its content."""

_VERSION = re.compile(r"\+?[0-9]+")


def parse_version(child: str) -> int | None:
    """Parse a directory name as TF-Serving does: a non-negative base-10 int64. Otherwise return None."""
    return int(child) if _VERSION.fullmatch(child) and int(child) < 2**63 else None


class ModelRoot(ABC):
    """Pass only names returned by `list_names`, which prevents path traversal by a caller's model name."""

    def __init__(self) -> None:
        self._referenced_files: dict[str, tuple[Hashable, list[str]]] = {}

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the model names. Raise OSError if the root cannot be read."""

    @abstractmethod
    def read_files[T](self, snapshot: FileSnapshot, reader: Callable[[Path], T]) -> T:
        """Return `reader(local_root)`. The files of `snapshot` stay there for the result's lifetime."""

    @abstractmethod
    def _list_children(self, directory: str) -> list[str]: ...

    @abstractmethod
    def _scan_files(self, path: str) -> FileSnapshot:
        """Snapshot the file at `path`, or all files below it."""

    @abstractmethod
    def _format_import_advice(self, model: ImportableModel, name: str) -> str:
        """Return how to convert `model` to a version of the model `name`."""

    def get_policies(self) -> dict[str, VersionPolicy]:
        """A model root has no version policies: any version is loaded on request."""
        return {}

    def read_model_files[T](self, name: str, snapshot: FileSnapshot, reader: Callable[[Path], T]) -> T:
        """Like `read_files`, but `reader` takes the model's directory."""
        return self.read_files(snapshot, lambda local_root: reader(local_root / name))

    def compute_checksums(self, name: str, snapshot: FileSnapshot) -> FileSnapshot:
        """Return a snapshot that a change of permissions or timestamps does not affect, where possible."""
        return snapshot

    def list_versions(self, name: str, *, missing_ok: bool = True) -> dict[int, str]:
        """Map version numbers, ascending, to directory names. Of `007` and `7`, the last sorted wins."""
        try:
            children = sorted(self._list_children(name))
        except FileNotFoundError:
            if not missing_ok:
                raise
            return {}
        versions = {number: child for child in children if (number := parse_version(child)) is not None}
        return dict(sorted(versions.items()))

    def find_importable_model(self, path: str) -> ImportableModel | None:
        def list_children(directory: str) -> list[str]:
            with suppress(FileNotFoundError, NotADirectoryError):
                return self._list_children(directory)
            return []

        return find_importable_model(path, list_children)

    def find_import_advice(self, name: str, directory: str | None = None) -> str:
        """Return how to import the model in `name` or its version `directory`, or "" if there is none."""
        model = self.find_importable_model(f"{name}/{directory}" if directory else name)
        if model is None:
            return ""
        return self._format_import_advice(
            model, suggest_model_name(name) if name.startswith("models--") else name
        )

    def list_importable_files(self) -> dict[str, str]:
        """Map a model name to its import advice, for each model that lies directly in the root."""
        children = sorted(filter(_is_model_name, self._list_children("")))
        models = {suggest_model_name(child): model for child in children if (model := recognize_file(child))}
        # `save_pretrained` writes a checkpoint beside the model `saved_model`.
        may_be_checkpoint = "config.json" in children and "saved_model" not in children
        if may_be_checkpoint and (model := self.find_importable_model("")) and model.is_checkpoint:
            models["checkpoint"] = model
        return {name: self._format_import_advice(model, name) for name, model in models.items()}

    def get_snapshot(self, name: str, directory: str | None) -> FileSnapshot:
        """Snapshot the version `directory`, if any, its config, and the files that the config references."""
        snapshot = self._scan_files(f"{name}/{directory}") if directory else {}
        config = f"{name}/{directory}/assets.extra/{FILE_NAME}"
        if config not in snapshot:
            config = f"{name}/{FILE_NAME}"
            snapshot |= self._scan_files(config)
        for path in self._list_referenced_files(config, snapshot.get(config)):
            snapshot |= self._scan_files(path)
        return snapshot

    def _list_referenced_files(self, config: str, file_state: Hashable) -> list[str]:
        cached = self._referenced_files.get(config)
        if cached is None or cached[0] != file_state:
            paths = []
            with suppress(UnusableModel):  # Loading the model reports it.
                parsed = (
                    self.read_files({config: file_state}, lambda root: read_config(root / config))
                    if file_state
                    else ModelConfig()
                )
                paths = [
                    posixpath.normpath(path.as_posix())
                    for path in list_referenced_files(Path(config), parsed)
                ]
            cached = self._referenced_files[config] = (file_state, paths)
        return cached[1]


class DirectoryRoot(ModelRoot):
    """Uses `os`, because fsspec would hold the GIL long enough at each poll to delay calls."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def list_names(self) -> list[str]:
        with os.scandir(self._path) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir() and _is_model_name(entry.name))

    def read_files[T](self, snapshot: FileSnapshot, reader: Callable[[Path], T]) -> T:
        return reader(Path(self._path))

    def compute_checksums(self, name: str, snapshot: FileSnapshot) -> FileSnapshot:
        full_paths = (os.path.join(self._path, path) for path in snapshot)
        return {full_path: _hash_file(full_path) for full_path in full_paths}

    def _list_children(self, directory: str) -> list[str]:
        return os.listdir(os.path.join(self._path, directory))

    def _format_import_advice(self, model: ImportableModel, name: str) -> str:
        source, model_directory = (os.path.normpath(f"{self._path}/{path}") for path in (model.path, name))
        return format_import_advice(model.kind, source, model_directory)

    def _scan_files(self, path: str) -> FileSnapshot:
        full_path = os.path.join(self._path, path)
        try:
            status = os.stat(full_path)
        except FileNotFoundError, NotADirectoryError:
            return {}
        if not S_ISDIR(status.st_mode):
            # ctime detects a copy that preserves the size and mtime.
            return {path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)}
        snapshot: FileSnapshot = {}
        for child in self._list_children(path):
            snapshot |= self._scan_files(f"{path}/{child}")
        return snapshot


class UrlRoot(ModelRoot):
    """TensorFlow reads local files, so each version is copied to a temporary directory."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str) -> None:
        super().__init__()
        self._filesystem = filesystem
        self._path = path.rstrip("/")

    def list_names(self) -> list[str]:
        self._filesystem.invalidate_cache()
        entries = self._filesystem.ls(self._path, detail=True)
        directories = (_get_basename(entry["name"]) for entry in entries if entry["type"] == "directory")
        return sorted(filter(_is_model_name, directories))

    def read_files[T](self, snapshot: FileSnapshot, reader: Callable[[Path], T]) -> T:
        local_root = Path(tempfile.mkdtemp(prefix="whyserve-model-"))
        try:
            for path in snapshot:
                if not (local_root / path).resolve().is_relative_to(local_root.resolve()):
                    raise UnusableModel("BAD_CONFIG", f"`{path}` lies outside the model root.")
                (local_root / path).parent.mkdir(parents=True, exist_ok=True)
                self._download_file(path, local_root / path)
            result = reader(local_root)
        except BaseException:
            shutil.rmtree(local_root)
            raise
        weakref.finalize(result, shutil.rmtree, local_root, ignore_errors=True)
        return result

    def _download_file(self, path: str, target: Path) -> None:
        try:
            self._filesystem.get_file(f"{self._path}/{path}", str(target))
        except Exception as error:  # Each object store has its own exceptions.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Unavailable("UNREADABLE_FILES", f"`{path}` cannot be fetched: {cause}.") from error

    def _list_children(self, directory: str) -> list[str]:
        self._filesystem.invalidate_cache()
        paths = self._filesystem.ls(f"{self._path}/{directory}".removesuffix("/"), detail=False)
        return list(map(_get_basename, paths))

    def _format_import_advice(self, model: ImportableModel, name: str) -> str:
        advice = format_import_advice(model.kind, f"./{model.path}", f"./{name}")
        return f"{advice}\nRun it in a local copy of the model root, and upload the new version."

    def _scan_files(self, path: str) -> FileSnapshot:
        self._filesystem.invalidate_cache()
        entries = self._filesystem.find(f"{self._path}/{path}", detail=True)
        return {
            full_path.removeprefix(f"{self._path}/"): tuple(str(info.get(key)) for key in _FILE_STATE_KEYS)
            for full_path, info in entries.items()
            if info["type"] == "file" and not full_path.endswith("/")
        }


# The metadata keys that change with a file on S3, GCS, Azure and other fsspec file systems.
_FILE_STATE_KEYS = ("size", "ETag", "etag", "generation", "mtime", "created")


def open_root(url: str, storage_options: Mapping[str, Any]) -> ModelRoot:
    return create_root(*open_url(url, storage_options))


def create_root(filesystem: fsspec.AbstractFileSystem, path: str) -> ModelRoot:
    return DirectoryRoot(path) if isinstance(filesystem, LocalFileSystem) else UrlRoot(filesystem, path)


def _hash_file(path: str) -> bytes | None:
    """Return None for a file that is unreadable or not a regular file."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


def _is_model_name(directory: str) -> bool:
    return directory.isprintable() and not directory.startswith(".") and directory != "lost+found"


def _get_basename(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))

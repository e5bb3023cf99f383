"""Adds a version to a model directory atomically, so that a polling server never sees a partial one."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

PRUNING_RECORD = "assets.extra/whyserve_pruning.json"
REPAIR_RECORD = "assets.extra/whyserve_repair.json"
_GRAPH = "saved_model.pb"


def add_version(model_directory: Path, write: Callable[[Path], object]) -> Path:
    """Call `write` on an empty directory, rename it to the next version, and return its path."""
    model_directory.mkdir(parents=True, exist_ok=True)
    # Servers ignore a directory whose name is not a number.
    staging = model_directory / f".incoming-{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        write(staging)
        for file in staging.rglob("*"):
            if file.is_file():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        while True:
            version_numbers = [int(path.name) for path in _list_versions(model_directory)]
            version = model_directory / str(max(version_numbers, default=0) + 1)
            try:
                return staging.rename(version)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # Another writer took this number.
                    raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_model_directory(model_directory: Path) -> None:
    """Raise `ValueError` if no version can be added to `model_directory`. Call it before any long work."""
    nearest = next(path for path in (model_directory, *model_directory.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{nearest} is not a writable directory.")
    real, advice = model_directory.resolve(), "Pass the model's directory, which holds the numbered versions."
    if _is_version(real) or (real.name.isdecimal() and not any(map(_is_version, _list_versions(real)))):
        raise ValueError(f"{model_directory} is a version, or is named like one. {advice}")
    if enclosing_version := next(filter(_is_version, real.parents), None):
        raise ValueError(f"{model_directory} lies inside the version {enclosing_version}. {advice}")
    if inner := next((path for path in real.glob(f"*/*/{_GRAPH}") if path.parent.name.isdecimal()), None):
        raise ValueError(
            f"{model_directory} is a model root: it holds the model `{inner.parent.parent.name}`. "
            f"Pass one model's directory, such as {model_directory / 'NAME'}."
        )


def check_same_model(model_directory: Path, name: str, graph_sha256: str | None = None) -> None:
    """Raise `ValueError` if a modified copy of the model `name` would supersede a different model.

    The name can be checked before the job; `graph_sha256`, the hash of the source graph, only after it.
    """
    versions = _list_versions(model_directory)
    if not versions or name in (
        _read_source_name(versions[-1] / record) for record in (PRUNING_RECORD, REPAIR_RECORD)
    ):
        return
    graphs = (version / _GRAPH for version in reversed(versions) if _is_version(version))
    if name not in (model_directory.name, model_directory.resolve().name) or (
        graph_sha256 is not None and graph_sha256 not in map(hash_file, graphs)
    ):
        raise ValueError(
            f"{model_directory} holds another model than `{name}`, and a new version would replace it "
            f"wherever it is served. Pass a new directory, or the one that `{name}` is served from."
        )


def _list_versions(model_directory: Path) -> list[Path]:
    """In ascending order."""
    return sorted(
        (path for path in model_directory.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )


def _is_version(directory: Path) -> bool:
    return os.path.exists(directory / _GRAPH)


def _read_source_name(record: Path) -> str | None:
    try:
        return json.loads(record.read_bytes())["source"]["name"]
    except OSError, ValueError, LookupError, TypeError:
        return None


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

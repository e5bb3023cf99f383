"""Where the models are: below one model root, or each at a base path of its own."""

import os
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from whyserve_server.runtime.filesystems import open_url
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.model_config import (
    ConfiguredModel,
    ModelConfigError,
    VersionPolicy,
    parse_model_config,
)
from whyserve_server.serving.root import FileSnapshot, ModelRoot, create_root, open_root

type ModelSource = ModelRoot | ConfiguredSource


class ConfiguredSource:
    """The models of `model_config_file` or `model_base_path`, with the methods of a `ModelRoot`."""

    def __init__(self, models: Mapping[str, ConfiguredModel], settings: Settings) -> None:
        self._settings = settings
        self._locations: dict[str, tuple[ModelRoot, str]] = {}
        self.set_models(models)

    def set_models(self, models: Mapping[str, ConfiguredModel]) -> None:
        """Replace all models. If a base path cannot be opened, raise `ModelConfigError` and keep them."""
        self._locations = {name: self._open_base_path(name, model) for name, model in models.items()}
        self.models = models

    def get_policies(self) -> dict[str, VersionPolicy]:
        """Return the policies by model name. With `tf_serving`, TF-Serving selects the versions instead."""
        models = {} if self._settings.tf_serving else self.models
        return {name: model.policy for name, model in models.items()}

    def list_names(self) -> list[str]:
        return sorted(self._locations)

    def list_versions(self, name: str) -> dict[int, str]:
        """A missing base path raises FileNotFoundError, so that a lost mount unloads nothing."""
        root, model_directory = self._locations[name]
        return root.list_versions(model_directory, missing_ok=False)

    def find_import_advice(self, name: str, directory: str | None = None) -> str:
        root, model_directory = self._locations[name]
        return root.find_import_advice(model_directory, directory)

    def list_importable_files(self) -> dict[str, str]:
        return {}

    def get_snapshot(self, name: str, directory: str | None) -> FileSnapshot:
        root, model_directory = self._locations[name]
        return root.get_snapshot(model_directory, directory)

    def compute_checksums(self, name: str, snapshot: FileSnapshot) -> FileSnapshot:
        root, model_directory = self._locations[name]
        return root.compute_checksums(model_directory, snapshot)

    def read_model_files[T](self, name: str, snapshot: FileSnapshot, reader: Callable[[Path], T]) -> T:
        root, model_directory = self._locations[name]
        return root.read_model_files(model_directory, snapshot, reader)

    def _open_base_path(self, name: str, model: ConfiguredModel) -> tuple[ModelRoot, str]:
        """Return (the parent directory as a root, the name of the base path in it)."""
        try:
            filesystem, path = open_url(model.base_path, self._settings.storage_options)
        except Exception as error:  # Each object store has its own exceptions.
            raise ModelConfigError(f"The base path of `{name}` cannot be opened: {error}") from error
        parent, model_directory = posixpath.split(posixpath.normpath(path))
        return create_root(filesystem, parent), model_directory


def read_config_file(url: str, storage_options: Mapping[str, Any]) -> bytes:
    try:
        filesystem, path = open_url(url, storage_options)
        filesystem.invalidate_cache()
        return filesystem.cat_file(path)
    except Exception as error:  # Each object store has its own exceptions.
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise ModelConfigError(f"It cannot be read: {cause}.") from error


def open_model_source(settings: Settings) -> ModelSource:
    """As in TF-Serving, `model_config_file` overrides `model_base_path`."""
    if settings.model_config_file:
        content = read_config_file(settings.model_config_file, settings.storage_options)
        return ConfiguredSource(parse_model_config(content), settings)
    if base_path := settings.model_base_path:
        base_path = base_path if "://" in base_path else os.path.abspath(os.path.expanduser(base_path))
        return ConfiguredSource({settings.model_name: ConfiguredModel(base_path)}, settings)
    return open_root(settings.models, settings.storage_options)

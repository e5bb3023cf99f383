"""The files beside an .onnx or .keras file that give its tokenizer, preprocessing and class names."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from whyserve_server.classifier.config import (
    FILE_NAME,
    TRANSFORMERS_FILE_NAMES,
    ModelConfig,
    get_config_path,
    list_referenced_files,
    merge_config,
    read_config,
)
from whyserve_server.classifier.transformers_files import TransformersFiles, read_transformers_files
from whyserve_server.errors import UnusableModel
from whyserve_server.importing.sources.base import ImportContext
from whyserve_server.importing.version_files import write_config

_LABELS_FILE_NAME = "labels.txt"


class CompanionFiles:
    """Copies the transformers files into the version on construction. `write_config` completes it."""

    def __init__(self, context: ImportContext) -> None:
        self._version_directory = context.version_directory
        directory = Path(context.options.source).absolute().parent
        # Optimum's `onnx/`, or a version directory. Any other parent's files may describe another model.
        is_nested = directory.name == "onnx" or directory.name.isdecimal()
        self._directories = [directory, directory.parent] if is_nested else [directory]
        self._shared_config_path = context.version_directory.parent / FILE_NAME
        self._config_path = self._find_file(FILE_NAME) or self._shared_config_path
        self.config = read_config(self._config_path)
        paths = [path for name in TRANSFORMERS_FILE_NAMES if (path := self._find_file(name))]
        if self._config_path != self._shared_config_path:
            paths += list_referenced_files(self._config_path, self.config)
        transformers_paths = {
            path.name: path
            for path in reversed(paths)
            if path.name in TRANSFORMERS_FILE_NAMES and path.is_file()
        }
        for name, path in transformers_paths.items():
            shutil.copyfile(path, self._version_directory / name)
        self._used_names = sorted(transformers_paths)
        self.transformers_files: TransformersFiles = read_transformers_files(
            None, self.config, self._version_directory
        )

    def write_config(
        self, defaults: Mapping[str, Any], class_count: int, embedded_names: Sequence[str] = ()
    ) -> list[str]:
        """Write the config and the class names, and return notes for the user.

        `defaults` are whyserve.toml keys, and `embedded_names` class names, from the model file itself. If
        there are no keys to write, the version gets no config, so that the model directory's applies.
        """
        user_keys = self.config.model_dump(exclude_unset=True)
        defaults = {**defaults, **self._get_vocabulary_keys()}
        is_shared = self._config_path.resolve() == self._shared_config_path.resolve()
        if defaults or not is_shared:
            self._write_version_config(merge_config(ModelConfig.model_validate(defaults), user_keys))
        if self._config_path.is_file() and (defaults or not is_shared):
            self._used_names.append(FILE_NAME)
        notes = [] if self.config.classes else self._write_class_names(max(class_count, 2), embedded_names)
        return [f"Copied into the version: {', '.join(self._used_names)}."] * bool(self._used_names) + notes

    def _find_file(self, name: str) -> Path | None:
        return next(filter(Path.is_file, (directory / name for directory in self._directories)), None)

    def _get_vocabulary_keys(self) -> dict[str, Any]:
        """Older BERT exports have a vocab.txt and no tokenizer.json."""
        files, text = self.transformers_files, self.config.text
        if files.tokenizer or text.tokenizer or text.vocabulary or "tokenizer_class" not in files.settings:
            return {}
        path = self._find_file("vocab.txt")
        return {"text": {"vocabulary": str(path)}} if path else {}

    def _write_version_config(self, config: ModelConfig) -> None:
        """Copy the files that `config` names too, so that the version is self-contained."""
        keys = config.model_dump(mode="json", exclude_unset=True)
        paths = {
            key: self._config_path.parent / keys["text"][key]
            for key in ("tokenizer", "vocabulary")
            if getattr(config.text, key)
        }
        for key, path in paths.items():
            if not path.is_file():
                raise UnusableModel("BAD_TOKENIZER", f"`{key}` in {self._config_path} names no file: {path}")
            keys["text"][key] = path.name
        write_config(self._version_directory, keys)
        for path in paths.values():
            shutil.copyfile(path, get_config_path(self._version_directory).with_name(path.name))
            self._used_names += [path.name] * (path.name not in self._used_names)

    def _write_class_names(self, class_count: int, embedded_names: Sequence[str]) -> list[str]:
        """Store them as config.json's `id2label`, which a whyserve.toml that is added later overrides."""
        candidates = {"config.json": self.transformers_files.classes, "The model's metadata": embedded_names}
        if path := self._find_file(_LABELS_FILE_NAME):
            lines = path.read_text("utf-8-sig", errors="replace").splitlines()
            candidates[_LABELS_FILE_NAME] = [line.strip() for line in lines if line.strip()]
        notes = []
        for origin, names in candidates.items():
            if len(names) == class_count:
                if origin != "config.json":
                    settings_path = self._version_directory / "config.json"
                    settings = json.loads(settings_path.read_bytes()) if settings_path.exists() else {}
                    settings_path.write_text(json.dumps({**settings, "id2label": dict(enumerate(names))}))
                    notes.append(f"{origin} gave the class names.")
                return notes
            if names:
                notes.append(
                    f"{origin} has {len(names)} class names, but the model has {class_count} classes."
                )
        has_own_config = get_config_path(self._version_directory) != self._shared_config_path
        target = f"the version's assets.extra/{FILE_NAME}" if has_own_config else self._shared_config_path
        return [*notes, f'The classes have no names. To name them, add classes = ["...", "..."] to {target}.']

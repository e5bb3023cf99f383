"""Reads the files of a transformers export: class names, problem type, tokenizer and image processor."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from whyserve_server.classifier.config import (
    TRANSFORMERS_FILE_NAMES,
    IncompleteConfigError,
    ModelConfig,
    list_referenced_files,
    merge_config,
)
from whyserve_server.errors import UnusableModel

_NO_LIMIT = 100_000  # A tokenizer without a length limit is saved with a very large one.
# Position ids of these model types start after the padding id, which reduces the maximum length.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "longformer", "mpnet", "roberta-prelayernorm")


@dataclass(frozen=True)
class TransformersFiles:
    """`settings` holds the keys of config.json and tokenizer_config.json that have a value."""

    settings: dict[str, Any]
    tokenizer: Path | None
    added_tokens: dict[str, int] = field(default_factory=dict)
    preprocessor: dict[str, Any] = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        names = self.settings.get("id2label", {})
        return [str(names[key]) for key in sorted(names, key=int)]

    @property
    def length(self) -> int | None:
        positions = self.settings.get("max_position_embeddings") or self.settings.get("n_positions")
        if positions and self.settings.get("model_type") in _OFFSET_POSITIONS:
            positions -= self.settings.get("pad_token_id", 1) + 1
        limits = (positions, self.settings.get("model_max_length"))
        return min((limit for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)

    @property
    def has_tokenizer_limit(self) -> bool:
        return bool(0 < self.settings.get("model_max_length", 0) < _NO_LIMIT)

    def apply_problem_type(self, config: ModelConfig) -> ModelConfig:
        problem = None if config.scores else self.settings.get("problem_type")
        if problem == "regression":
            raise IncompleteConfigError(
                "config.json says that the model is a regression.", 'scores = "logits"  # if not'
            )
        return (
            merge_config(config, {"scores": "sigmoid"}) if problem == "multi_label_classification" else config
        )


def find_transformers_files(
    config_file: Path | None, config: ModelConfig, version_directory: Path | None
) -> dict[str, Path]:
    """Return paths by file name. The version directory takes precedence over the config's directory."""
    paths = [version_directory / name for name in TRANSFORMERS_FILE_NAMES] if version_directory else []
    paths += list_referenced_files(config_file, config) if config_file else []
    return {
        path.name: path for path in reversed(paths) if path.name in TRANSFORMERS_FILE_NAMES and path.is_file()
    }


def read_transformers_files(
    config_file: Path | None, config: ModelConfig, version_directory: Path | None
) -> TransformersFiles:
    paths = find_transformers_files(config_file, config, version_directory)
    return TransformersFiles(
        _read_json_object(paths.get("config.json")) | _read_json_object(paths.get("tokenizer_config.json")),
        paths.get("tokenizer.json"),
        _read_json_object(paths.get("added_tokens.json")),
        _read_json_object(paths.get("preprocessor_config.json")),
    )


def _read_json_object(path: Path | None) -> dict[str, Any]:
    """Return the keys whose value is not null."""
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UnusableModel("BAD_CONFIG", f"`{path.name}` is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        return {}
    return {key: value for key, value in content.items() if value is not None}

"""TF-Serving's model config file: model names, base paths, version policies and version labels."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2


class ModelConfigError(ValueError):
    """The model config file cannot be read or applied."""


@dataclass(frozen=True)
class VersionPolicy:
    """Serve the `max_count` highest versions that load, among `specific_versions`. None means no limit."""

    max_count: int | None = 1
    specific_versions: frozenset[int] | None = None
    labels: Mapping[str, int] = field(default_factory=dict)

    def list_candidates(self, versions: Collection[int]) -> list[int]:
        """Return the members of `versions` that may be served, highest first."""
        allowed = versions if self.specific_versions is None else self.specific_versions
        return sorted((version for version in versions if version in allowed), reverse=True)


@dataclass(frozen=True)
class ConfiguredModel:
    base_path: str
    policy: VersionPolicy = field(default_factory=VersionPolicy)


def parse_model_config(content: bytes) -> dict[str, ConfiguredModel]:
    """Parse a `ModelServerConfig` in text format into models by name, or raise `ModelConfigError`."""
    try:
        config = text_format.Parse(content.decode("utf-8-sig"), model_server_config_pb2.ModelServerConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise ModelConfigError(f"It is not a ModelServerConfig in text format: {str(error)[:300]}") from None
    if not config.HasField("model_config_list"):
        raise ModelConfigError("It has no `model_config_list`.")
    models: dict[str, ConfiguredModel] = {}
    for entry in config.model_config_list.config:
        if not entry.name:
            raise ModelConfigError(f"The model with base_path `{entry.base_path}` has no `name`.")
        if entry.name in models:
            raise ModelConfigError(f"Model `{entry.name}` is listed more than once.")
        _validate_entry(entry)
        models[entry.name] = ConfiguredModel(entry.base_path, _parse_policy(entry))
    return models


def _validate_entry(entry: Any) -> None:
    if not (os.path.isabs(entry.base_path) or "://" in entry.base_path):
        raise ModelConfigError(
            f"`base_path` of `{entry.name}` must be an absolute path or a URL; got `{entry.base_path}`."
        )
    platform = "OTHER" if entry.model_type == model_server_config_pb2.OTHER else entry.model_platform
    if platform not in ("", "tensorflow"):
        raise ModelConfigError(f"`model_platform` of `{entry.name}` must be `tensorflow`; got `{platform}`.")
    if entry.HasField("logging_config"):
        raise ModelConfigError(f"`logging_config` of `{entry.name}` is not supported. Remove it.")


def _parse_policy(entry: Any) -> VersionPolicy:
    policy, labels = entry.model_version_policy, dict(entry.version_labels)
    match policy.WhichOneof("policy_choice"):
        case "all":
            return VersionPolicy(None, None, labels)
        case "specific":
            return VersionPolicy(None, frozenset(policy.specific.versions), labels)
        case _:
            return VersionPolicy(policy.latest.num_versions or 1, None, labels)

"""Applies edits of the model config file. An invalid edit keeps the previous configuration."""

import logging
import time
from collections.abc import Mapping

from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.model_config import ConfiguredModel, ModelConfigError, parse_model_config
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.sources import ConfiguredSource, read_config_file

log = logging.getLogger(__name__)


class ConfigWatcher:
    """Call `poll_file` before each poll of the models, from the same thread."""

    def __init__(self, registry: ModelRegistry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings
        self._next_read_time = 0.0
        self._content = b""
        self._last_problem = ""

    def poll_file(self) -> None:
        """Read the file if `model_config_file_poll_wait_seconds` have passed. Each problem is logged once."""
        url, interval = self._settings.model_config_file, self._settings.model_config_file_poll_wait_seconds
        if not (url and interval) or time.monotonic() < self._next_read_time:
            return
        try:
            previous_content = self._content
            self._content = read_config_file(url, self._settings.storage_options)
            if self._content != previous_content:
                return  # A partial write may parse, so the next call must read the same content.
            self._apply_models(parse_model_config(self._content))
            self._last_problem = ""
        except ModelConfigError as error:
            if str(error) != self._last_problem:
                fields = {"problem": str(error)}
                log.error("model config rejected; keeping the previous one", extra={"fields": fields})
            self._last_problem = str(error)
        self._next_read_time = time.monotonic() + interval

    def _apply_models(self, models: Mapping[str, ConfiguredModel]) -> None:
        source = self._registry.catalog.root
        assert isinstance(source, ConfiguredSource)
        if models == source.models:
            return
        if not self._settings.tf_serving:
            for name, model in models.items():
                self._validate_labels(name, model.policy.labels)
        source.set_models(models)
        log.info("model config applied", extra={"fields": {"models": len(models)}})

    def _validate_labels(self, name: str, labels: Mapping[str, int]) -> None:
        policy = self._registry.catalog.policies.get(name)
        current_labels = policy.labels if policy else {}
        for label, version in labels.items():
            if current_labels.get(label) == version or self._registry.is_loaded(name, version):
                continue
            if label in current_labels or not self._settings.allow_version_labels_for_unavailable_models:
                raise ModelConfigError(
                    f"Label `{label}` of `{name}` names version {version}, which is not available. "
                    "Add the version to `model_version_policy` first, and assign the label once it is loaded."
                )

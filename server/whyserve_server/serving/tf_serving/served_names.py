"""Maps model directories to TF-Serving's model names."""

import time
from collections.abc import Callable

from whyserve_server.classifier.config import FILE_NAME, read_config
from whyserve_server.serving.root import ModelRoot


class ServedNames:
    """Reads `served_name` from ROOT/NAME/whyserve.toml.

    A version's own config is ignored: the name is needed to resolve the version, and a pruned model copies
    its original's config into another directory. Without a `root`, the names are TF-Serving's already.
    """

    def __init__(
        self, root: ModelRoot | None, has_directory: Callable[[str], bool], recheck_seconds: float
    ) -> None:
        self._root, self._has_directory, self._recheck_seconds = root, has_directory, recheck_seconds
        self._cache: dict[str, tuple[str, float]] = {}

    def get_served_name(self, name: str) -> str:
        if self._root is None or not self._has_directory(name):
            return name
        served, read_at = self._cache.get(name, ("", -float("inf")))
        if (now := time.monotonic()) < read_at + self._recheck_seconds:
            return served
        if served:
            self._cache[name] = served, now  # Other calls use the cached name during a slow read.
        try:
            served = _read_served_name(self._root, name)
        except Exception:  # Like a loaded model, the name survives a broken config or a store outage.
            if not served:
                raise
        self._cache[name] = served, now
        return served


def _read_served_name(root: ModelRoot, name: str) -> str:
    snapshot = root.get_snapshot(name, None)
    config = root.read_model_files(name, snapshot, lambda directory: read_config(directory / FILE_NAME))
    return config.served_name or name

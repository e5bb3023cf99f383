"""Loads model versions into the cache, and caches load failures so that they are not retried per call."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import ServiceError, Unavailable, UnusableModel
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.serving.catalog import ModelCatalog
from whyserve_server.serving.root import FileSnapshot
from whyserve_server.serving.version_cache import LoadedVersion, PredictOnlyModel, VersionCache, VersionKey

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
"""The retry delay for a failure that may be transient. Other failures are retried when the files change."""

type LoadFunction = Callable[[str, int, Path], Classifier | PredictOnlyModel]
"""Takes (model name, version, version directory)."""
type WarmUpFunction = Callable[[str, Classifier | PredictOnlyModel], None]
"""Takes (model name, model), and raises a `ServiceError` if the model must not be served."""


@dataclass(frozen=True)
class LoadFailure:
    """`can_predict` is True if the version runs, and only failed to load as a classifier."""

    error_type: type[ServiceError]
    reason: str
    message: str
    snapshot: FileSnapshot
    retry_time: float
    can_predict: bool

    def to_error(self) -> ServiceError:
        return self.error_type(self.reason, self.message)


class VersionLoader:
    """Hold `lock` to load or unload a version. Reading `failures` and the cache needs no lock."""

    def __init__(self, catalog: ModelCatalog, cache: VersionCache, load: LoadFunction, metrics: Metrics):
        self.lock = threading.RLock()
        self.failures: dict[VersionKey, LoadFailure] = {}
        self.warm_up: WarmUpFunction | None = None
        self._catalog, self._cache, self._load, self._metrics = catalog, cache, load, metrics

    def get_cached_failure(self, key: VersionKey, snapshot: FileSnapshot) -> LoadFailure | None:
        """Return the version's last failure, unless its files have changed or a retry is due."""
        failure = self.failures.get(key)
        is_current = failure and failure.snapshot == snapshot and time.monotonic() < failure.retry_time
        return failure if is_current else None

    def ensure_loaded(
        self, key: VersionKey, snapshot: FileSnapshot, allow_predict_only: bool
    ) -> LoadedVersion | LoadFailure:
        """Load or reload the version, unless the outcome for `snapshot` is already known.

        A failed reload keeps the loaded model. A `PredictOnlyModel` counts as a failure, and is only cached
        with `allow_predict_only` or in place of an earlier one.
        """
        entry, classifier = self._cache.entries.get(key), self._cache.get_classifier(*key)
        if entry and entry.snapshot != snapshot and not self.get_cached_failure(key, snapshot):
            self._accept_metadata_change(key, entry, snapshot)
        if entry and classifier and entry.snapshot == snapshot:
            self.failures.pop(key, None)
            return entry
        if failure := self.get_cached_failure(key, snapshot):
            if not (allow_predict_only and failure.can_predict):
                return failure
            if entry:
                return entry
        loaded, failure = self._load_version(key, snapshot)
        if failure:
            self.failures[key] = failure
        else:
            self.failures.pop(key, None)
        if loaded and (not failure or (not classifier and (allow_predict_only or entry))):
            self._cache.store_version(key, entry := loaded)
        return entry if entry and (allow_predict_only or not failure) else self.failures[key]

    def unload_removed_versions(self) -> None:
        for name, version in self._cache.entries.keys() | self.failures.keys():
            if version not in self._catalog.directories.get(name, ()):
                self.failures.pop((name, version), None)
                self._cache.unload_version((name, version))

    def _accept_metadata_change(self, key: VersionKey, entry: LoadedVersion, snapshot: FileSnapshot) -> None:
        """If the contents of the files are unchanged, as after `chmod`, mark `entry` as current."""
        if self._catalog.root.compute_checksums(key[0], snapshot) == entry.checksums:
            if (failure := self.failures.get(key)) and failure.snapshot == entry.snapshot:
                self.failures[key] = replace(failure, snapshot=snapshot)
            entry.snapshot = snapshot

    def _load_version(
        self, key: VersionKey, snapshot: FileSnapshot
    ) -> tuple[LoadedVersion | None, LoadFailure | None]:
        """Read the files, and log and count the outcome. A `PredictOnlyModel` comes with its failure."""
        (name, version), start_time = key, time.monotonic()
        fields = {"model": name, "version": version}
        model, loaded, error = None, None, None
        try:
            directory = self._catalog.directories[name][version]
            root = self._catalog.root
            is_saved_model = any(path.endswith(f"/{directory}/saved_model.pb") for path in snapshot)
            if not is_saved_model and (advice := root.find_import_advice(name, directory)):
                raise UnusableModel("NEEDS_IMPORT", advice)
            model = root.read_model_files(
                name, snapshot, lambda path: self._load(name, version, path / directory)
            )
            checksums = root.compute_checksums(name, snapshot)
            if self.warm_up:
                self.warm_up(name, model)
            if self._catalog.get_snapshot(name, version) != snapshot:
                raise Unavailable("MODEL_CHANGING", "Its files changed while they were read.")
            loaded = LoadedVersion(model, snapshot, checksums)
        except Exception as load_error:  # One model must not affect the others, whatever is in its files.
            model, error = None, load_error
        if isinstance(model, PredictOnlyModel):
            error, model.error = model.error, None  # The traceback references everything that was loaded.
        self._cache.has_garbage = True  # A load leaves reference cycles, whether or not it succeeds.
        self._metrics.model_loads.labels(name, "failed" if error else "loaded").inc()
        if error is None:
            seconds = round(time.monotonic() - start_time, 2)
            log.info("model loaded", extra={"fields": fields | {"seconds": seconds}})
            return loaded, None
        is_transient = isinstance(error, Unavailable) or not isinstance(error, ServiceError)
        if not isinstance(error, ServiceError):
            log.error("reading a model failed", exc_info=error, extra={"fields": fields})
            error = UnusableModel("UNREADABLE_MODEL", f"Reading it failed with {type(error).__name__}.")
        scope = " for explanations" if model else ""
        message = f"Version {version} of `{name}` cannot be used{scope}. {error.message}"
        log.warning("model not loaded", extra={"fields": fields | {"problem": message}})
        retry_time = time.monotonic() + RETRY_SECONDS if is_transient else math.inf
        return loaded, LoadFailure(type(error), error.reason, message, snapshot, retry_time, bool(model))

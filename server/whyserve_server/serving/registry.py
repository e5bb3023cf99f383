"""Resolves a model name and version to a loaded model."""

import threading
import time
from collections.abc import Callable

from whyserve.v1 import model_pb2
from whyserve_server.classifier.model import Classifier
from whyserve_server.errors import DeadlineExceeded, NotFound, ServiceError, Unavailable, UnusableModel
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.serving.catalog import ModelCatalog
from whyserve_server.serving.sources import ModelSource
from whyserve_server.serving.version_cache import LoadedVersion, PredictOnlyModel, VersionCache
from whyserve_server.serving.version_loader import LoadFunction, VersionLoader


class ModelRegistry:
    """Thread-safe. Lookups of a loaded version take no lock; loads are serialized.

    `ModelPoller` maintains `latest_classifiers` and `latest_runnable` for the warm models. A runnable version
    may be higher than the latest classifier. Every `deadline` is a `time.monotonic()` value.

    A model with a version policy is never loaded on demand. The poller sets its `served_versions`, highest
    first, and its `ended_versions`.
    """

    def __init__(self, root: ModelSource, load: LoadFunction, metrics: Metrics, max_cached: int) -> None:
        self.catalog, self.cache = ModelCatalog(root), VersionCache(max_cached)
        self.loader = VersionLoader(self.catalog, self.cache, load, metrics)
        self.latest_classifiers: dict[str, Classifier] = {}
        self.latest_runnable: dict[str, Classifier | PredictOnlyModel] = {}
        self.served_versions: dict[str, list[int]] = {}
        self.ended_versions: dict[str, set[int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.catalog.directories

    def list_names(self) -> list[str]:
        return list(self.catalog.directories)

    def list_versions(self, name: str) -> list[int]:
        return list(self.catalog.directories.get(name, ()))

    def resolve_label(self, name: str, label: str) -> int | None:
        """Return the version with `label`, or None if the model has no such label."""
        policy = self.catalog.policies.get(name)
        return policy.labels.get(label) if policy else None

    def get_serving_versions(self) -> dict[str, int]:
        """Return the version that is explained by default, for each warm model."""
        return {name: model.version for name, model in self.latest_classifiers.copy().items()}

    def get_classifier(
        self, name: str, version: int | None = None, deadline: float | None = None
    ) -> Classifier:
        """Return `version`, or the latest explainable version for None, loading it if necessary."""
        if version is None:
            return self.latest_classifiers.get(name) or self._load_latest(name, deadline, self.get_classifier)
        entry = self.cache.entries.get((name, version))
        if entry is None or isinstance(entry.model, PredictOnlyModel):
            entry = self._load_on_demand(name, version, deadline, allow_predict_only=False)
        entry.last_used = time.monotonic()
        assert not isinstance(entry.model, PredictOnlyModel)
        return entry.model

    def get_runnable_model(
        self, name: str, version: int | None, deadline: float | None
    ) -> Classifier | PredictOnlyModel:
        """Like `get_classifier`, but also accept a version that cannot be explained."""
        if version is None:
            return self.latest_runnable.get(name) or self._load_latest(
                name, deadline, self.get_runnable_model
            )
        entry = self.cache.entries.get((name, version))
        entry = entry or self._load_on_demand(name, version, deadline, allow_predict_only=True)
        entry.last_used = time.monotonic()
        return entry.model

    def is_loaded(self, name: str, version: int | None) -> bool:
        """Return whether `get_runnable_model` would return without blocking."""
        return name in self.latest_runnable if version is None else (name, version) in self.cache.entries

    def get_load_errors(self, name: str) -> dict[int, ServiceError | None]:
        """Map each version whose load was attempted to its error, or to None if it can predict."""
        errors: dict[int, ServiceError | None] = {}
        for version in self.list_versions(name):
            if (name, version) in self.cache.entries:
                errors[version] = None
            elif failure := self.loader.failures.get((name, version)):
                if not failure.can_predict:
                    errors[version] = failure.to_error()
                elif name not in self.catalog.policies:
                    errors[version] = None
        return errors

    def describe_model(self, name: str, deadline: float | None = None) -> model_pb2.ModelInfo:
        try:
            info = model_pb2.ModelInfo()
            info.CopyFrom(self.get_classifier(name, None, deadline).get_info())
            info.problem = self.get_problem(name) or info.problem
        except (NotFound, Unavailable, UnusableModel) as error:
            info = model_pb2.ModelInfo(model=model_pb2.ModelSpec(name=name), problem=error.message)
        info.versions[:] = self.list_versions(name)
        return info

    def get_problem(self, name: str) -> str:
        """Return why the current files of the highest version are not served, or an empty string."""
        failure = self.loader.failures.get((name, max(self._list_candidates(name), default=-1)))
        catalog_error = self.catalog.read_errors.get(name) or self.catalog.import_errors.get(name)
        return catalog_error or (failure.message if failure else "")

    def unload_unused_versions(self, warm_names: set[str]) -> None:
        """Unload removed and excess versions. Only `warm_names` stay pinned."""
        with self.loader.lock:
            for latest in (self.latest_classifiers, self.latest_runnable):
                for name in latest.keys() - warm_names:
                    del latest[name]
            self.loader.unload_removed_versions()
            self._evict_versions()

    def _list_candidates(self, name: str) -> list[int]:
        """Return the versions that may be served, highest first."""
        policy, versions = self.catalog.policies.get(name), self.list_versions(name)
        return policy.list_candidates(versions) if policy else versions[::-1]

    def _evict_versions(self) -> None:
        runnable = {(name, model.version) for name, model in self.latest_runnable.copy().items()}
        configured = {key for key in self.cache.entries if key[0] in self.catalog.policies}
        self.cache.evict_versions(pinned=self.get_serving_versions().items() | runnable | configured)

    def _load_latest[T](self, name: str, deadline: float | None, get: Callable[..., T]) -> T:
        if not self.catalog.require_model(name):
            if name in self.catalog.read_errors:
                raise UnusableModel("UNREADABLE_MODEL", self.catalog.read_errors[name])
            self.catalog.require_no_import_error(name)
            raise NotFound(
                "NO_VERSION", f"`{name}` has no version directory. The layout is ROOT/NAME/1/saved_model.pb."
            )
        errors = []
        for version in self.served_versions.get(name) or self._list_candidates(name):
            try:
                return get(name, version, deadline)
            except UnusableModel as error:
                errors.append(error)
        if not errors:
            raise NotFound("NO_VERSION", f"`{name}` has none of the versions that its version policy lists.")
        raise errors[0]

    def _load_on_demand(
        self, name: str, version: int, deadline: float | None, *, allow_predict_only: bool
    ) -> LoadedVersion:
        key = name, version
        # A prediction that began before a swap is explained by the version that made it.
        unloaded = None if allow_predict_only else self.cache.find_unloaded_version(key)
        if unloaded and isinstance(unloaded.model, PredictOnlyModel):
            unloaded = None
        if name in self.catalog.policies:
            if unloaded and key not in self.cache.entries:
                return unloaded
            raise self._create_not_served_error(name, version, allow_predict_only)
        snapshot = self.catalog.require_version(name, version)
        if unloaded and unloaded.snapshot == snapshot:
            return unloaded
        failure = self.loader.get_cached_failure(key, snapshot)
        if failure and not (allow_predict_only and failure.can_predict):
            raise failure.to_error()
        timeout = -1 if deadline is None else min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
        if not self.loader.lock.acquire(timeout=timeout):
            raise DeadlineExceeded("DEADLINE_EXCEEDED", "The deadline passed while models were loading.")
        try:
            outcome = self.loader.ensure_loaded(key, snapshot, allow_predict_only)
            self._evict_versions()
        finally:
            self.loader.lock.release()
        if not isinstance(outcome, LoadedVersion):
            raise outcome.to_error()
        return outcome

    def _create_not_served_error(self, name: str, version: int, allow_predict_only: bool) -> ServiceError:
        """Explain why a version of a model with a version policy is not available."""
        served, failure = self.served_versions.get(name, []), self.loader.failures.get((name, version))
        if failure and (not failure.can_predict or (version in served and not allow_predict_only)):
            return UnusableModel(failure.reason, failure.message)
        return NotFound(
            "UNKNOWN_VERSION",
            f"Version {version} of `{name}` is not served. "
            f"Served under its version policy: {', '.join(map(str, served)) or 'none'}.",
        )

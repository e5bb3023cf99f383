"""Keeps the registry in sync with the model root, and selects the version that each model serves."""

import logging
import time

from whyserve_server.runtime.metrics import Metrics
from whyserve_server.serving.catalog import record_read_errors
from whyserve_server.serving.model_config import VersionPolicy
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.root import FileSnapshot
from whyserve_server.serving.version_cache import VersionKey

log = logging.getLogger(__name__)
type _Snapshots = dict[VersionKey, FileSnapshot]


class ModelPoller:
    """Keeps loaded what each version policy selects, and the latest version of `max_warm` other models.

    Without a policy, a replaced version is unloaded once no call has named it for `replaced_idle_seconds`.
    Call `poll_root` from one thread only.
    """

    def __init__(
        self, registry: ModelRegistry, metrics: Metrics, max_warm: int, replaced_idle_seconds: float = 0
    ) -> None:
        self._replaced_idle_seconds = replaced_idle_seconds
        self._replaced: set[VersionKey] = set()
        self._registry, self._metrics, self._max_warm = registry, metrics, max_warm
        self._warm: set[str] = set()
        self._snapshots: _Snapshots = {}

    def poll_root(self, *, require_stable: bool = True) -> None:
        """Load, reload and unload versions. `require_stable` skips files that changed since the last poll."""
        registry, catalog, read_errors = self._registry, self._registry.catalog, dict[str, str]()
        previous_import_errors = catalog.import_errors
        catalog.scan_root(read_errors)
        for name, problem in catalog.import_errors.items() - previous_import_errors.items():
            log.warning("model not loaded", extra={"fields": {"model": name, "problem": problem}})
        directories = catalog.directories
        was_warm, self._warm = self._warm, self._warm & directories.keys()
        candidates = [name for name in directories if name not in self._warm and directories[name]]
        self._warm |= catalog.policies.keys() or set(candidates[: self._max_warm - len(self._warm)])
        default_versions = self._get_default_versions()

        previous, self._snapshots = self._snapshots, {}
        for name in sorted(self._warm):
            with record_read_errors(name, read_errors):
                if policy := catalog.policies.get(name):
                    self._apply_policy(name, policy, previous if require_stable else None)
                else:
                    self._load_latest_version(name, previous if require_stable else None)
        for name, version in registry.cache.entries.copy().keys() - self._snapshots.keys():
            if version in directories.get(name, ()):
                with record_read_errors(name, read_errors):
                    self._load_if_stable((name, version), previous, allow_predict_only=True)
        for name in read_errors.keys() - catalog.read_errors.keys():
            log.warning("model not readable", extra={"fields": {"model": name, "problem": read_errors[name]}})
        catalog.read_errors = read_errors
        self._unload_replaced_versions(default_versions)
        registry.unload_unused_versions(self._warm)
        for versions_by_name in (registry.served_versions, registry.ended_versions):
            for name in versions_by_name.keys() - catalog.policies.keys():
                del versions_by_name[name]
        # A collection blocks all calls, so it does not compete with the first ones after a swap.
        if not require_stable or self._get_default_versions() <= default_versions:
            registry.cache.collect_garbage()

        versions = registry.get_serving_versions()
        for name in was_warm | self._warm:
            self._metrics.model_version.labels(name).set(versions.get(name, -1))
            self._metrics.model_problem.labels(name).set(bool(registry.get_problem(name)))

    def _get_default_versions(self) -> set[VersionKey]:
        """Return the versions that serve calls without a version."""
        latest = (*self._registry.latest_runnable.items(), *self._registry.latest_classifiers.items())
        return {(name, model.version) for name, model in latest}

    def _unload_replaced_versions(self, previous_defaults: set[VersionKey]) -> None:
        registry, policies = self._registry, self._registry.catalog.policies
        candidates = (self._replaced | previous_defaults) - self._get_default_versions()
        self._replaced = set()
        with registry.loader.lock:
            for key in candidates:
                if key[0] not in policies and (entry := registry.cache.entries.get(key)):
                    if time.monotonic() - entry.last_used >= self._replaced_idle_seconds:
                        registry.cache.unload_version(key)
                    else:
                        self._replaced.add(key)

    def _apply_policy(self, name: str, policy: VersionPolicy, previous: _Snapshots | None) -> None:
        """Load the versions that `policy` selects, and unload the others once one of them is available."""
        registry, cache = self._registry, self._registry.cache
        served, is_pending = list[int](), False
        for version in policy.list_candidates(registry.list_versions(name)):
            if len(served) == policy.max_count:
                break
            is_stable = self._load_if_stable((name, version), previous, allow_predict_only=True)
            if (name, version) in cache.entries:
                served.append(version)
            else:
                is_pending |= not is_stable
        previous_served = registry.served_versions.get(name, [])
        if not served:
            if is_pending:  # A removed version is served until its fallback is loaded.
                return
            served = [version for version in previous_served if (name, version) in cache.entries]
            served = [version for version in served if version in registry.list_versions(name)]
        models = [cache.entries[name, version].model for version in served]
        classifiers = [model for version in served if (model := cache.get_classifier(name, version))]
        registry.served_versions[name] = served
        _set_latest_model(registry.latest_runnable, name, models)
        _set_latest_model(registry.latest_classifiers, name, classifiers)
        ended = registry.ended_versions.get(name, set()) | set(previous_served)
        registry.ended_versions[name] = ended - set(served)
        with registry.loader.lock:
            for key in [key for key in cache.entries if key[0] == name and key[1] not in served]:
                cache.unload_version(key)

    def _load_latest_version(self, name: str, previous: _Snapshots | None) -> None:
        """Serve the highest version that runs, and the highest that can be explained."""
        registry, has_runnable = self._registry, False
        for version in reversed(registry.list_versions(name)):
            is_stable = self._load_if_stable((name, version), previous, allow_predict_only=not has_runnable)
            if (entry := registry.cache.entries.get((name, version))) and not has_runnable:
                registry.latest_runnable[name], has_runnable = entry.model, True
            if model := registry.cache.get_classifier(name, version):
                registry.latest_classifiers[name] = model
            # A removed version is served until its fallback is loaded.
            if model or (not is_stable and self._is_served_version_removed(name)):
                return
        registry.latest_classifiers.pop(name, None)
        if not has_runnable:
            registry.latest_runnable.pop(name, None)

    def _load_if_stable(self, key: VersionKey, previous: _Snapshots | None, allow_predict_only: bool) -> bool:
        """Return False, without loading, if the version's files differ from their `previous` snapshot."""
        snapshot = self._snapshots[key] = self._registry.catalog.get_snapshot(*key)
        if previous is not None and previous.get(key) != snapshot:
            return False
        with self._registry.loader.lock:
            self._registry.loader.ensure_loaded(key, snapshot, allow_predict_only)
        return True

    def _is_served_version_removed(self, name: str) -> bool:
        served = self._registry.latest_classifiers.get(name), self._registry.latest_runnable.get(name)
        return any(model and model.version not in self._registry.list_versions(name) for model in served)


def _set_latest_model[T](latest: dict[str, T], name: str, models: list[T]) -> None:
    if models:
        latest[name] = models[0]
    else:
        latest.pop(name, None)

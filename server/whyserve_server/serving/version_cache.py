"""The loaded model versions, with LRU eviction."""

import gc
import time
import weakref
from collections.abc import Set
from dataclasses import dataclass, field

from whyserve_server.classifier.model import Classifier
from whyserve_server.graph.servable import Servable
from whyserve_server.runtime.allocator import release_free_memory
from whyserve_server.serving.root import FileSnapshot

type VersionKey = tuple[str, int]

_MAX_COLLECTION_INTERVAL = 64  # In calls of `collect_garbage`.


@dataclass(eq=False)
class PredictOnlyModel:
    """A version that TensorFlow can run, but that failed to load as a classifier because of `error`."""

    version: int
    servable: Servable
    error: Exception | None


@dataclass
class LoadedVersion:
    model: Classifier | PredictOnlyModel
    snapshot: FileSnapshot
    checksums: FileSnapshot = field(default_factory=dict)
    last_used: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, eq=False)
class _UnloadedVersion:
    key: VersionKey
    model: weakref.ref[Classifier | PredictOnlyModel]
    snapshot: FileSnapshot


class VersionCache:
    """An unloaded version lives on while a call refers to it, so unloading never disturbs a call."""

    def __init__(self, max_unpinned: int) -> None:
        self.entries: dict[VersionKey, LoadedVersion] = {}
        self.has_garbage = False
        self._max_unpinned = max_unpinned
        self._unloaded: list[_UnloadedVersion] = []
        self._calls_since_garbage = 0

    def get_classifier(self, name: str, version: int) -> Classifier | None:
        entry = self.entries.get((name, version))
        return None if entry is None or isinstance(entry.model, PredictOnlyModel) else entry.model

    def has_classifier(self, name: str) -> bool:
        return any(key[0] == name and self.get_classifier(*key) for key in list(self.entries))

    def unload_version(self, key: VersionKey) -> None:
        if entry := self.entries.get(key):
            self._track_unloaded(key, entry)
            del self.entries[key]

    def store_version(self, key: VersionKey, entry: LoadedVersion) -> None:
        if previous := self.entries.get(key):
            self._track_unloaded(key, previous)
        self.entries[key] = entry

    def find_unloaded_version(self, key: VersionKey) -> LoadedVersion | None:
        """Return the version if it was unloaded, and a call or a job still refers to it."""
        for unloaded in reversed(self._unloaded):
            if unloaded.key == key and (model := unloaded.model()):
                return LoadedVersion(model, unloaded.snapshot)
        return None

    def _track_unloaded(self, key: VersionKey, entry: LoadedVersion) -> None:
        self._unloaded.append(_UnloadedVersion(key, weakref.ref(entry.model), entry.snapshot))
        self.has_garbage = True

    def evict_versions(self, pinned: Set[VersionKey]) -> None:
        """Unload the least recently used versions outside `pinned`, down to the size limit."""
        unpinned = sorted(self.entries.keys() - pinned, key=lambda key: self.entries[key].last_used)
        for key in unpinned[: -self._max_unpinned]:
            self.unload_version(key)

    def collect_garbage(self) -> None:
        """A TensorFlow graph has reference cycles, and glibc keeps freed pages until they are trimmed.

        While a call or a job refers to an unloaded version, collection repeats with exponential backoff.
        """
        count = self._calls_since_garbage = 0 if self.has_garbage else self._calls_since_garbage + 1
        is_retry_due = count.bit_count() == 1 or count % _MAX_COLLECTION_INTERVAL == 0
        if not (self.has_garbage or (self._unloaded and is_retry_due)):
            return
        self.has_garbage, candidates = False, self._unloaded.copy()
        gc.collect()
        for unloaded in candidates:
            if unloaded.model() is None:
                self._unloaded.remove(unloaded)
        release_free_memory()

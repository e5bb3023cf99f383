"""Lists and reads the audits and comparisons in the result store."""

import functools
from contextlib import suppress
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from whyserve.v1.audit_pb2 import Audit
from whyserve.v1.compare_pb2 import Comparison
from whyserve_server.errors import NotFound
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ListedResult, ResultStore
from whyserve_server.store.traffic import is_traffic_id

_PAGE_SIZE = 50  # The first listing parses each result, and an audit of photos has megabytes.
_SUMMARY_CACHE_SIZE = 2000


@dataclass(frozen=True)
class AuditSummary:
    """`models` has (name, version) pairs. For a comparison, the metrics are the second version's."""

    result: ListedResult
    models: list[tuple[str, int]]
    data: str
    accuracy: float | None
    rules: int
    shortcuts: int


class StoredAudits:
    def __init__(self, files: FileStore) -> None:
        self._results = ResultStore(files)
        self._get_summary = functools.lru_cache(_SUMMARY_CACHE_SIZE)(self._read_summary)

    def list_summaries(
        self, start: int, include_traffic: bool = True
    ) -> tuple[list[AuditSummary], int | None]:
        """Return one page, newest first, and the `start` of the next page if there is one."""
        results = [
            result
            for result in self._results.list_results()
            if not result.has_attachments and (include_traffic or not is_traffic_id(result.dataset_id))
        ]
        end = start + _PAGE_SIZE
        summaries = list(filter(None, map(self._get_summary, results[start:end])))
        return summaries, end if end < len(results) else None

    def get_result(self, dataset_id: str, job_id: str) -> Audit | Comparison:
        if (message := self._find_result(dataset_id, job_id)) is None:
            raise NotFound("UNKNOWN_AUDIT", "This audit is not in the store, or is damaged. Run it again.")
        return message

    def _find_result(self, dataset_id: str, job_id: str) -> Audit | Comparison | None:
        """The store records no message type, so accept the type whose data set id parses as `dataset_id`."""
        if stored := self._results.read_result(dataset_id, job_id):
            with suppress(DecodeError):
                if (audit := Audit.FromString(stored.message)).dataset.id == dataset_id:
                    return audit
            with suppress(DecodeError):
                if (comparison := Comparison.FromString(stored.message)).after.dataset.id == dataset_id:
                    return comparison
        return None

    def _read_summary(self, result: ListedResult) -> AuditSummary | None:
        if (message := self._find_result(result.dataset_id, result.job_id)) is None:
            return None
        audits = [message] if isinstance(message, Audit) else [message.before, message.after]
        last, quality = audits[-1], audits[-1].quality
        return AuditSummary(
            result,
            models=[(audit.model.name, audit.model.version) for audit in audits],
            data=last.dataset.name or last.dataset.id,
            accuracy=quality.model_holdout_accuracy if quality.HasField("model_holdout_accuracy") else None,
            rules=quality.rule_count,
            shortcuts=len(last.shortcuts),
        )

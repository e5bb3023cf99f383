"""The RPCs that read, label and delete records."""

import heapq
import time
from collections.abc import Iterator
from dataclasses import dataclass

from whyserve.v1 import job_pb2, model_pb2, records_pb2
from whyserve_server.errors import InvalidInput, NotFound
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.store.records.schema import Record
from whyserve_server.store.records.store import RecordStore
from whyserve_server.usecases.explain_text.service import IsActive
from whyserve_server.usecases.recording.recorder import Recorder
from whyserve_server.usecases.records.labels import attach_labels
from whyserve_server.usecases.records.messages import build_record_message
from whyserve_server.usecases.records.on_demand import RecordExplainer
from whyserve_server.usecases.records.periods import Period, parse_period
from whyserve_server.usecases.records.traffic import TrafficService

_DEFAULT_FOUND_RECORDS, _MAX_FOUND_RECORDS, _MAX_SAMPLED_RECORDS = 20, 10_000, 1_000_000
_OTHER_WORKERS_WRITE_SECONDS = 2.5  # They write their queues every 2 seconds.

type _LimitedRequest = (
    records_pb2.FindRecordsRequest
    | records_pb2.SampleRecordsRequest
    | records_pb2.CreateTrafficDatasetRequest
)


@dataclass(frozen=True)
class RecordService:
    store: RecordStore
    recorder: Recorder
    traffic: TrafficService
    explainer: RecordExplainer
    backend: Backend
    settings: Settings

    def find_records(
        self, request: records_pb2.FindRecordsRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[records_pb2.FindRecordsResponse]:
        model, period = _read_model_name(request.model_name), parse_period(request.period)
        limit = _read_limit(request, _DEFAULT_FOUND_RECORDS, _MAX_FOUND_RECORDS)
        request_id = request.request_id if request.HasField("request_id") else None
        if request.HasField("row_index") and request_id is None:
            raise InvalidInput("BAD_OPTION", "`row_index` applies only with `request_id`.")
        for wait in (self.recorder.flush_records, self._wait_for_writers):
            wait()  # The other workers are awaited only if nothing is found.
            if records := self._read_matches(request, period, limit + 1):
                break
        notes = self._list_store_notes(model)
        if not records:
            notes = [*self._explain_absence(model), *notes]
            if request_id is not None:
                message = f"`{model[:100]}` has no record with the request id {request_id[:100]!r}"
                message += f" and row {request.row_index}" * request.HasField("row_index")
                message += f" {period.describe()}." if request.period else "."
                raise NotFound("UNKNOWN_RECORD", " ".join([message, *notes]))
        for record in records[:limit]:
            record_message = build_record_message(record)
            if request.explain and not record.explanation:
                self.explainer.add_explanation(record_message, record, deadline, is_active)
            self.explainer.add_picture(record_message, record, deadline)
            yield records_pb2.FindRecordsResponse(record=record_message)
        if len(records) > limit:
            notes.append(f"More records match than the limit of {limit:,}.")
        yield from (records_pb2.FindRecordsResponse(note=note) for note in notes)

    def sample_records(
        self, request: records_pb2.SampleRecordsRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[records_pb2.SampleRecordsResponse]:
        def get_exclusion(record: Record) -> str | None:
            return "with a label" if record.label and not request.include_labelled else None

        model, period = _read_model_name(request.model_name), parse_period(request.period)
        limit = _read_limit(request, self.settings.traffic_max_rows, _MAX_SAMPLED_RECORDS)
        self._wait_for_writers()
        sample = self.traffic.sample_records(model, period, limit, get_exclusion, is_active)
        for record in sample.records:
            yield records_pb2.SampleRecordsResponse(record=build_record_message(record))
        for note in sample.list_notes() + self._list_store_notes(model):
            yield records_pb2.SampleRecordsResponse(note=note)

    def create_traffic_dataset(
        self, request: records_pb2.CreateTrafficDatasetRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[records_pb2.CreateTrafficDatasetResponse]:
        model, period = _read_model_name(request.model_name), parse_period(request.period)
        limit = _read_limit(request, self.settings.traffic_max_rows, _MAX_SAMPLED_RECORDS)
        yield records_pb2.CreateTrafficDatasetResponse(job=job_pb2.Job(stage="Sampling the recorded traffic"))
        self._wait_for_writers()
        result = self.traffic.create_dataset(model, period, limit, is_active)
        result.notes.extend(self._list_store_notes(model))
        yield records_pb2.CreateTrafficDatasetResponse(result=result)

    def label_records(
        self, request: records_pb2.LabelRecordsRequest, deadline: float | None
    ) -> records_pb2.LabelRecordsResponse:
        if not request.labels:
            raise InvalidInput("BAD_DATA", "`labels` must hold at least one label; got none.")
        model = self.backend.resolve_model(model_pb2.ModelSpec(name=request.model_name), deadline)
        self._wait_for_writers()
        return attach_labels(self.store, request.model_name, model.scoring.classes, request.labels)

    def delete_records(self, request: records_pb2.DeleteRecordsRequest) -> records_pb2.DeleteRecordsResponse:
        model, request_ids = _read_model_name(request.model_name), list(dict.fromkeys(request.request_ids))
        if not request_ids:
            raise InvalidInput("BAD_OPTION", "`request_ids` must hold at least one id; got none.")
        self._wait_for_writers()
        # Records first: a data set that is created after this either lacks them or sees the tombstone.
        deletion = self.store.delete_records(model, request_ids)
        dataset_ids = self.traffic.delete_derived_datasets(model, request_ids)
        return records_pb2.DeleteRecordsResponse(
            record_count=sum(deletion.record_counts.values()),
            dataset_ids=dataset_ids,
            unknown_request_ids=[name for name in request_ids if name not in deletion.record_counts],
            unreadable_files=deletion.unreadable_files
            + self.traffic.datasets.store.list_unreadable_traffic(),
        )

    def _read_matches(
        self, request: records_pb2.FindRecordsRequest, period: Period, limit: int
    ) -> list[Record]:
        model, omit = request.model_name, () if request.explain else ("explanation", "image", "inputs")
        if request.HasField("row_index"):
            records = self.store.scan_records(model, *period, request_ids=[request.request_id], omit=omit)
            matches = (record for record in records if record.row_index == request.row_index)
            return heapq.nlargest(limit, matches, key=lambda record: record.time)
        request_id = request.request_id if request.HasField("request_id") else None
        return self.store.find_records(
            model, request_id, start=period.start, end=period.end, limit=limit, omit=omit
        )

    def _wait_for_writers(self) -> None:
        """Return once this server's earlier calls are in the store, unless it is failing."""
        self.recorder.flush_records()
        if self.recorder.is_enabled and self.settings.workers > 1:
            time.sleep(_OTHER_WORKERS_WRITE_SECONDS)

    def _explain_absence(self, model: str) -> Iterator[str]:
        if not self.backend.has_model(model):
            yield f"The server has no model `{model[:100]}`."
        if (rate := self.settings.record_rate) < 1:
            yield f"This server records {100 * rate:g}% of calls (--record-rate)."
        if policy := self.store.read_policy():
            yield f"Records are kept for {policy.retention_days:g} days."

    def _list_store_notes(self, model: str) -> list[str]:
        if files := self.store.list_unreadable_files(model):
            return [f"{len(files):,} record files cannot be read and were skipped, such as {files[0]}."]
        return []


def _read_model_name(name: str) -> str:
    if not name:
        raise InvalidInput("BAD_OPTION", "`model_name` must not be empty.")
    return name


def _read_limit(request: _LimitedRequest, default: int, maximum: int) -> int:
    if not request.HasField("limit"):
        return default
    if not 1 <= request.limit <= maximum:
        raise InvalidInput("BAD_OPTION", f"`limit` must be from 1 to {maximum:,}; got {request.limit:,}.")
    return request.limit

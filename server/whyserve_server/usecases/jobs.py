"""The use cases that run as jobs. Each builds a `JobSpec`, and streams the job's progress and result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from whyserve.v1 import job_pb2
from whyserve.v1.audit_pb2 import ExplainGlobalRequest, ExplainGlobalResponse
from whyserve.v1.compare_pb2 import CompareVersionsRequest, CompareVersionsResponse
from whyserve.v1.drift_pb2 import CompareDataRequest, CompareDataResponse
from whyserve.v1.prune_pb2 import FileChunk, PruneModelRequest, PruneModelResponse
from whyserve.v1.repair_pb2 import RepairModelRequest, RepairModelResponse
from whyserve_server.jobs.runner import JobRunner
from whyserve_server.jobs.spec import JobSpec
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.results import StoredResult
from whyserve_server.usecases.audit.specs import build_audit_spec, build_compare_spec
from whyserve_server.usecases.compare_data.request import build_drift_spec
from whyserve_server.usecases.prune.request import build_prune_job
from whyserve_server.usecases.repair.request import build_repair_spec

IsActive = Callable[[], bool]


@dataclass(frozen=True)
class JobService:
    backend: Backend
    datasets: DatasetStore
    runner: JobRunner
    settings: Settings

    def audit_model(
        self, request: ExplainGlobalRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[ExplainGlobalResponse]:
        model = self.backend.resolve_model(request.model, deadline)
        spec = build_audit_spec(
            model, self.datasets.get_dataset(request.dataset_id), request.options, self.settings
        )
        return self._stream_job(spec, is_active, ExplainGlobalResponse)

    def compare_versions(
        self, request: CompareVersionsRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[CompareVersionsResponse]:
        models = [self.backend.resolve_model(spec, deadline) for spec in (request.before, request.after)]
        spec = build_compare_spec(
            models, self.datasets.get_dataset(request.dataset_id), request.options, self.settings
        )
        return self._stream_job(spec, is_active, CompareVersionsResponse)

    def compare_data(
        self, request: CompareDataRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[CompareDataResponse]:
        model = self.backend.resolve_model(request.model, deadline)
        reference, current = map(self.datasets.get_dataset, (request.reference_id, request.dataset_id))
        spec = build_drift_spec(model, reference, current, request.options, self.settings)
        return self._stream_job(spec, is_active, CompareDataResponse)

    def prune_model(
        self, request: PruneModelRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[PruneModelResponse]:
        model = self.backend.resolve_model(request.model, deadline)
        spec = build_prune_job(
            model, self.datasets.get_dataset(request.dataset_id), request.options, self.settings
        )
        return self._stream_job(spec, is_active, PruneModelResponse, _stream_model_files)

    def repair_model(
        self, request: RepairModelRequest, deadline: float | None, is_active: IsActive
    ) -> Iterator[RepairModelResponse]:
        model = self.backend.resolve_model(request.model, deadline)
        spec = build_repair_spec(
            model, self.datasets.get_dataset(request.dataset_id), request.options, self.settings
        )
        return self._stream_job(spec, is_active, RepairModelResponse, _stream_model_files)

    def list_jobs(self) -> job_pb2.ListJobsResponse:
        return job_pb2.ListJobsResponse(jobs=self.runner.list_jobs())

    def cancel_job(self, job_id: str) -> job_pb2.CancelJobResponse:
        return job_pb2.CancelJobResponse(job=self.runner.cancel(job_id))

    def _stream_job(
        self, spec: JobSpec, is_active: IsActive, response_type: Any, send_files: Any = None
    ) -> Iterator[Any]:
        """`response_type` is a message class with the fields `job` and `result`."""
        for update in self.runner.stream_job(spec, is_active):
            if isinstance(update, job_pb2.Job):
                yield response_type(job=update)
                continue
            final_response = response_type()
            final_response.result.ParseFromString(update.result.message)
            final_response.result.cached = update.cached
            if send_files:
                yield from send_files(final_response, update.result)
            yield final_response


def _stream_model_files[R: (PruneModelResponse, RepairModelResponse)](
    final_response: R, stored: StoredResult
) -> Iterator[R]:
    """Stream the attachments, which are keyed by SHA-256. An empty file gets one empty chunk."""
    for file in final_response.result.files:
        blocks = stored.read_attachment(file.sha256)
        for block in chain([next(blocks, b"")], blocks):
            yield type(final_response)(chunk=FileChunk(path=file.path, content=block))

"""`whyserve.v1.ExplainerService`: the required permissions and the handler of each RPC."""

from collections.abc import Callable
from typing import Any

from whyserve.v1 import audit_pb2, dataset_pb2, job_pb2, text_pb2
from whyserve_server.api.access import Permission
from whyserve_server.api.app import App
from whyserve_server.api.call import Call
from whyserve_server.api.captures import capture_texts, make_image_callback
from whyserve_server.api.grpc import wire
from whyserve_server.api.grpc.adapter import GrpcCall, get_status_code
from whyserve_server.api.traffic_access import can_read_records, check_traffic_access, iter_strings
from whyserve_server.errors import ServiceError
from whyserve_server.store.traffic import is_traffic_id
from whyserve_server.usecases.explain_text.service import TextResult

Rpcs = dict[str, tuple[list[Permission], Callable[[Any, Any], Any]]]


def build_explainer_rpcs(app: App) -> Rpcs:
    wire.warm_up()

    def explain_text(request: text_pb2.ExplainTextRequest, call: GrpcCall) -> bytes:
        response = wire.encode_response(
            result := app.texts.explain_text(request, call.deadline, call.is_active)
        )
        if call.is_recorded:
            capture_texts(call, [result], request.inputs, len(call.serialized_request) + len(response))
        return response

    def explain_batch(request: text_pb2.BatchExplainTextRequest, call: GrpcCall) -> bytes:
        arguments = request, call.deadline, call.is_active
        if not call.is_recorded:
            return b"".join(app.texts.explain_batch(*arguments, _encode_batch_result))
        pairs = app.texts.explain_batch(*arguments, lambda result: (result, _encode_batch_result(result)))
        results, items = zip(*pairs, strict=True)
        response = b"".join(items)
        capture_texts(call, results, request.inputs, len(call.serialized_request) + len(response))
        return response

    def explain_image(request: audit_pb2.ExplainImageRequest, call: Call) -> audit_pb2.ExplainImageResponse:
        check_traffic_access(app.access, call, request.dataset_id)
        on_response = make_image_callback(call, request)
        return app.images.explain(request, call.deadline, call.is_active, on_response=on_response)

    def make_job_handler(job: Callable[..., Any]) -> Callable[[Any, Call], Any]:
        def handle_job(request: Any, call: Call) -> Any:
            check_traffic_access(app.access, call, *iter_strings(request))
            return job(request, call.deadline, call.is_active)

        return handle_job

    def delete_dataset(
        request: dataset_pb2.DeleteDatasetRequest, call: Call
    ) -> dataset_pb2.DeleteDatasetResponse:
        check_traffic_access(app.access, call, request.id)
        return app.datasets.delete_dataset(request.id)

    def list_jobs(_: job_pb2.ListJobsRequest, call: Call) -> job_pb2.ListJobsResponse:
        """A job's error message may quote its data."""
        jobs, include_traffic = app.jobs.list_jobs().jobs, can_read_records(app.access, call)
        return job_pb2.ListJobsResponse(
            jobs=[job for job in jobs if include_traffic or not _uses_traffic(job)]
        )

    def cancel_job(request: job_pb2.CancelJobRequest, call: Call) -> job_pb2.CancelJobResponse:
        for job in app.jobs.list_jobs().jobs:
            if job.id == request.id:
                check_traffic_access(app.access, call, job.dataset_id, job.reference_id)
        return app.jobs.cancel_job(request.id)

    records = app.record_service

    return {
        "ListModels": ([], lambda _, call: app.list_models(call)),
        "ExplainText": ([Permission.EXPLAIN], explain_text),
        "BatchExplainText": ([Permission.EXPLAIN], explain_batch),
        "ExplainImage": ([Permission.EXPLAIN], explain_image),
        "UploadDataset": ([Permission.UPLOAD], lambda requests, _: app.datasets.upload_dataset(requests)),
        "DeleteDataset": ([Permission.UPLOAD], delete_dataset),
        "ListDatasets": (
            [Permission.JOBS],
            lambda _, call: app.datasets.list_datasets(can_read_records(app.access, call)),
        ),
        "ExplainGlobal": ([Permission.JOBS], make_job_handler(app.jobs.audit_model)),
        "CompareVersions": ([Permission.JOBS], make_job_handler(app.jobs.compare_versions)),
        "CompareData": ([Permission.JOBS], make_job_handler(app.jobs.compare_data)),
        "PruneModel": ([Permission.JOBS, Permission.DOWNLOAD], make_job_handler(app.jobs.prune_model)),
        "RepairModel": ([Permission.JOBS, Permission.DOWNLOAD], make_job_handler(app.jobs.repair_model)),
        "ListJobs": ([Permission.JOBS], list_jobs),
        "CancelJob": ([Permission.JOBS], cancel_job),
        "FindRecords": ([Permission.RECORDS], make_job_handler(records.find_records)),
        "SampleRecords": ([Permission.RECORDS], make_job_handler(records.sample_records)),
        "CreateTrafficDataset": ([Permission.RECORDS], make_job_handler(records.create_traffic_dataset)),
        "LabelRecords": (
            [Permission.RECORDS],
            lambda request, call: records.label_records(request, call.deadline),
        ),
        "DeleteRecords": ([Permission.RECORDS], lambda request, _: records.delete_records(request)),
    }


def _uses_traffic(job: job_pb2.Job) -> bool:
    return is_traffic_id(job.dataset_id) or is_traffic_id(job.reference_id)


def _encode_batch_result(result: TextResult) -> bytes:
    if not isinstance(result, ServiceError):
        return wire.encode_batch_item(wire.encode_response(result))
    error = text_pb2.TextError(code=get_status_code(result), reason=result.reason, message=result.message)
    return text_pb2.BatchExplainTextResponse(results=[{"error": error}]).SerializeToString()

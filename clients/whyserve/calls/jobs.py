"""Data sets and jobs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from whyserve.calls.base import BaseClient
from whyserve.columns import ColumnOptions, pop_column_options, reject_options
from whyserve.errors import InvalidArgument, PermissionDenied, WhyserveError, warn_user
from whyserve.request_fields import build_message
from whyserve.v1 import dataset_pb2, job_pb2, records_pb2

if TYPE_CHECKING:
    from whyserve.images import ImageData
    from whyserve.text_data import TextData

type Data = Any
"""A stored `Dataset` or its id; "traffic:PERIOD"; a file's or directory's path; a DataFrame; `x`, `(x, y)` or
`(x, y, x_test, y_test)`, where `x` is an array of images or a list of texts."""
OnProgress = Callable[[job_pb2.Job], None]
TRAFFIC_PREFIX = "traffic:"
TRAFFIC_CAUSE = "recorded traffic has no columns"
STORED_DATASET_CAUSE = "the columns of a stored data set were chosen when it was uploaded"


class ImageSettings(TypedDict, total=False):
    """The `[image]` keys of whyserve.toml. Each one that is set overrides the model's."""

    pixels: Sequence[float] | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    channels: str | None
    resize: str | None
    antialias: bool | None
    center_crop: float | None
    transparency: str | None
    exif_turn: bool | None
    bit_depth: int | None


class DataOptions(ImageSettings, ColumnOptions, total=False):
    """The keywords of every call that runs a model on a data set."""


class JobCalls(BaseClient):
    async def upload_dataset(
        self,
        data: Data,
        *,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
        **options: Unpack[ColumnOptions],
    ) -> dataset_pb2.Dataset:
        """Upload images or texts, unless the server already has them. A warning lists skipped inputs."""
        columns = pop_column_options(options)
        if options:
            raise InvalidArgument(f"upload_dataset has no option {min(options)!r}.", "BAD_OPTION")
        if is_traffic(data):
            raise InvalidArgument(
                f"Recorded traffic is already on the server. Pass {data!r} as the data of a job.",
                "BAD_OPTION",
            )
        return await _upload_dataset(self, data, on_progress, timeout, columns)

    async def list_datasets(self, *, timeout: float | None = None) -> dataset_pb2.ListDatasetsResponse:
        """Return the stored data sets and the quota usage."""
        return await self._call_rpc("ListDatasets", dataset_pb2.ListDatasetsRequest(), timeout)

    async def delete_dataset(self, id: str, *, timeout: float | None = None) -> None:
        """Delete a data set and every result computed from it."""
        await self._call_rpc("DeleteDataset", build_message(dataset_pb2.DeleteDatasetRequest, id=id), timeout)

    async def list_jobs(self, *, timeout: float | None = None) -> list[job_pb2.Job]:
        """Return the running and recent jobs, newest first."""
        return list((await self._call_rpc("ListJobs", job_pb2.ListJobsRequest(), timeout)).jobs)

    async def cancel_job(self, id: str, *, timeout: float | None = None) -> job_pb2.Job:
        """Cancel a job, and return its resulting state."""
        return (
            await self._call_rpc("CancelJob", build_message(job_pb2.CancelJobRequest, id=id), timeout)
        ).job


async def ensure_dataset(
    client: BaseClient,
    data: Data,
    on_progress: OnProgress | None,
    timeout: float | None,
    columns: ColumnOptions,
    *,
    model: str,
) -> str:
    """Return the id of `data` on the server, uploading it if necessary. Traffic is that of `model`."""
    if is_traffic(data):
        reject_options(columns, TRAFFIC_CAUSE)
        period = data.removeprefix(TRAFFIC_PREFIX)
        return (await create_traffic_dataset(client, model, period, on_progress, timeout)).id
    if is_stored_dataset(data):
        reject_options(columns, STORED_DATASET_CAUSE)
        return data if isinstance(data, str) else data.id
    return (await _upload_dataset(client, data, on_progress, timeout, columns)).id


async def create_traffic_dataset(
    client: BaseClient,
    model: str,
    period: str,
    on_progress: OnProgress | None,
    timeout: float | None,
    limit: int | None = None,
) -> dataset_pb2.Dataset:
    request = build_message(
        records_pb2.CreateTrafficDatasetRequest, model_name=model, period=period, limit=limit
    )
    result = await run_job(client, "CreateTrafficDataset", request, on_progress, timeout)
    for note in result.notes:
        warn_user(f"{TRAFFIC_PREFIX}{period}: {note}")
    return result.dataset


def is_traffic(data: Data) -> bool:
    return isinstance(data, str) and data.startswith(TRAFFIC_PREFIX)


def is_stored_dataset(data: Data) -> bool:
    if isinstance(data, str):
        return is_traffic(data) or (bool(re.fullmatch("[0-9a-f]{32}", data)) and not os.path.exists(data))
    return isinstance(data, dataset_pb2.Dataset)


async def run_job(
    client: BaseClient, name: str, request: Any, on_progress: OnProgress | None, timeout: float | None
) -> Any:
    """Call the RPC `name`, which streams `job` updates, and return the `result` of its last response."""

    def handle_response(response: Any) -> None:
        if on_progress and response.HasField("job"):
            on_progress(response.job)

    last_response = await client._call_rpc(name, request, timeout, handle_response)
    if last_response is None or not last_response.HasField("result"):
        raise WhyserveError("The server ended the call without a result.")
    return last_response.result


async def _upload_dataset(
    client: BaseClient,
    data: Data,
    on_progress: OnProgress | None,
    timeout: float | None,
    columns: ColumnOptions,
) -> dataset_pb2.Dataset:
    local_data = await client._run_blocking(_read_local_data, data, columns)
    try:
        datasets = (await client._call_rpc("ListDatasets", dataset_pb2.ListDatasetsRequest())).datasets
    except PermissionDenied:  # The permission to upload does not include listing.
        datasets = []
    # Hashing reads every row, so it is done only if the server has a data set of the same size.
    size_bytes = local_data.count_bytes()
    if same_size := {dataset.id: dataset for dataset in datasets if dataset.size_bytes == size_bytes}:
        dataset_id = await client._run_blocking(local_data.compute_id)
        if dataset_id in same_size:
            return same_size[dataset_id]

    read_errors: list[Exception] = []
    requests = _iter_upload_requests(local_data, on_progress, read_errors)
    try:
        return (await client._call_rpc("UploadDataset", requests, timeout)).dataset
    except WhyserveError:
        if read_errors:
            raise read_errors[0] from None
        raise


def _iter_upload_requests(
    local_data: ImageData | TextData, on_progress: OnProgress | None, read_errors: list[Exception]
) -> Iterator[dataset_pb2.UploadDatasetRequest]:
    """gRPC would swallow an exception, so it goes to `read_errors`; the server rejects the short upload."""
    sent_count, stage = 0, f"Uploading the {'texts' if local_data.build_header().holds_texts else 'images'}"
    try:
        for request in local_data.iter_requests():
            yield request
            sent_count += len(request.chunk.labels)
            if on_progress:
                on_progress(job_pb2.Job(stage=stage, done=sent_count, total=len(local_data.labels)))
    except Exception as error:
        read_errors.append(error)


def _read_local_data(data: Data, columns: ColumnOptions) -> ImageData | TextData:
    from whyserve.data import load_data  # Callers that only explain texts need no NumPy.

    local_data = load_data(data, **columns)
    if local_data is not data and local_data.skipped:
        warn_user("Skipped: " + "; ".join(local_data.skipped))
    return local_data

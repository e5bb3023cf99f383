"""Recorded predictions: lookups, labels, exports and deletion."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from whyserve.calls.base import BaseClient
from whyserve.calls.jobs import TRAFFIC_PREFIX, OnProgress, create_traffic_dataset
from whyserve.errors import InvalidArgument, warn_user
from whyserve.request_fields import build_message
from whyserve.results import Record
from whyserve.v1 import dataset_pb2, records_pb2

type Period = str | tuple[datetime | None, datetime | None]
"""A duration up to now such as "7d", a date, "START..END" in ISO 8601, or (start, end). UTC by default."""
type Labels = str | os.PathLike[str] | Mapping[str, str | int] | Mapping[tuple[str, int], str | int]

DEFAULT_EXPORT_ROWS = 200


class RecordCalls(BaseClient):
    async def find_records(
        self,
        model: str,
        request_id: str | None = None,
        *,
        row_index: int | None = None,
        period: Period = "",
        limit: int | None = None,
        explain: bool | None = None,
        timeout: float | None = None,
    ) -> list[Record]:
        """Return the matching records, newest call first. An unknown `request_id` raises `NotFound`.

        Args:
            model: The model's name.
            request_id: The call's `x-request-id`. Default: any.
            row_index: With `request_id`, only this example of the call, from 0. Default: all.
            period: "7d", "2027-01-05", "START..END" in ISO 8601, or two datetimes. Default: any time.
            limit: Default: 20. A warning says if more records match.
            explain: Include images and explanations. A missing explanation is computed by the version that
                made the prediction, or not at all. Default: only with `request_id`.
            timeout: The deadline in seconds. Default: none.
        """
        request = build_message(
            records_pb2.FindRecordsRequest,
            model_name=model,
            request_id=request_id,
            row_index=row_index,
            period=_format_period(period),
            limit=limit,
            explain=request_id is not None if explain is None else explain,
        )
        return await _receive_records(self, "FindRecords", request, timeout)

    async def sample_records(
        self,
        model: str,
        *,
        period: Period = "",
        limit: int | None = None,
        include_labelled: bool = False,
        timeout: float | None = None,
    ) -> list[Record]:
        """Return a random sample of the traffic, oldest first. `limit` defaults to `traffic_max_rows`."""
        request = build_message(
            records_pb2.SampleRecordsRequest,
            model_name=model,
            period=_format_period(period),
            limit=limit,
            include_labelled=include_labelled,
        )
        return await _receive_records(self, "SampleRecords", request, timeout)

    async def export_records(
        self,
        model: str,
        path: str | os.PathLike[str],
        *,
        period: Period = "",
        limit: int = DEFAULT_EXPORT_ROWS,
        timeout: float | None = None,
    ) -> list[Record]:
        """Write a random sample of unlabelled traffic to a new table for `label_records`, and return it.

        `path` ends in .csv, .tsv, .xlsx or .jsonl. Images go to the directory NAME-images beside it.
        """
        from whyserve.record_files import check_export_path, write_records  # Lookups need no NumPy.

        check_export_path(Path(path))
        request = build_message(
            records_pb2.SampleRecordsRequest, model_name=model, period=_format_period(period), limit=limit
        )
        records = await _receive_records(self, "SampleRecords", request, timeout)
        await self._run_blocking(write_records, [record.message for record in records], Path(path))
        return records

    async def label_records(
        self, model: str, labels: Labels, *, timeout: float | None = None
    ) -> records_pb2.LabelRecordsResponse:
        """Attach true classes to records. The response lists the request ids that were skipped.

        `labels` is the path of a table with the columns `request_id`, `label` and optionally `row_index`; or
        a mapping from a request id, or a (request id, row index) pair, to a class name or index.
        """
        messages = await self._run_blocking(_read_labels, labels)
        request = build_message(records_pb2.LabelRecordsRequest, model_name=model, labels=messages)
        return await self._call_rpc("LabelRecords", request, timeout)

    async def delete_records(
        self, model: str, request_ids: str | Iterable[str], *, timeout: float | None = None
    ) -> records_pb2.DeleteRecordsResponse:
        """Delete records and their labels, with every data set that holds one and that data set's results."""
        request = build_message(
            records_pb2.DeleteRecordsRequest,
            model_name=model,
            request_ids=[request_ids] if isinstance(request_ids, str) else list(request_ids),
        )
        return await self._call_rpc("DeleteRecords", request, timeout)

    async def create_traffic_dataset(
        self,
        model: str,
        period: Period,
        *,
        limit: int | None = None,
        on_progress: OnProgress | None = None,
        timeout: float | None = None,
    ) -> dataset_pb2.Dataset:
        """Store a sample of `model`'s traffic as `data="traffic:PERIOD"` does, to reuse it with any model."""
        return await create_traffic_dataset(self, model, _format_period(period), on_progress, timeout, limit)


def _format_period(period: Period) -> str:
    if isinstance(period, str):
        return period.removeprefix(TRAFFIC_PREFIX)
    if any(time and time.utcoffset() is None for time in period):
        raise InvalidArgument(f"The datetimes of `period` must have a time zone; got {period}.", "BAD_OPTION")
    return "..".join(time.isoformat() if time else "" for time in period)


def _read_labels(labels: Labels) -> list[records_pb2.RecordLabel]:
    if isinstance(labels, str | os.PathLike):
        from whyserve.record_files import read_labels

        messages, notes = read_labels(Path(labels))
        for note in notes:
            warn_user(note)
        return messages
    keys = ((key, None) if isinstance(key, str) else key for key in labels)
    return [
        build_message(records_pb2.RecordLabel, request_id=request_id, row_index=row_index, label=str(label))
        for (request_id, row_index), label in zip(keys, labels.values(), strict=True)
    ]


async def _receive_records(
    client: BaseClient, name: str, request: Any, timeout: float | None
) -> list[Record]:
    responses: list[Any] = []
    await client._call_rpc(name, request, timeout, responses.append)
    for response in responses:
        if response.note:
            warn_user(response.note)
    return [Record(response.record) for response in responses if response.HasField("record")]

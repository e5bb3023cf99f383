"""Data sets of recorded traffic: their creation, and their deletion with the records that they hold."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched

import numpy as np

from whyserve.images.decoding import InvalidImageError, open_image
from whyserve.images.previews import encode_png
from whyserve.v1 import dataset_pb2, records_pb2
from whyserve_server.errors import NotFound, make_call_ended_error
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import StoredDataset
from whyserve_server.store.records.schema import Record
from whyserve_server.store.records.store import RecordStore
from whyserve_server.store.traffic import TrafficSource
from whyserve_server.store.upload import Upload
from whyserve_server.usecases.datasets import DatasetService
from whyserve_server.usecases.explain_text.service import IsActive
from whyserve_server.usecases.records.messages import build_layout
from whyserve_server.usecases.records.periods import Period, format_time
from whyserve_server.usecases.records.sampling import GetExclusion, Sample, sample_traffic

_UNUSED_FIELDS = ("explanation", "inputs", "outputs")
_RECORDS_PER_CANCELLATION_CHECK = 256
_TEXTS_PER_CHUNK = 1000
_MAX_EXPIRY_MARGIN_FRACTION = 0.05  # Of the retention period.


@dataclass(frozen=True)
class TrafficService:
    records: RecordStore
    datasets: DatasetService
    settings: Settings

    def sample_records(
        self, model: str, period: Period, max_rows: int, get_exclusion: GetExclusion, is_active: IsActive
    ) -> Sample:
        """Raise NO_TRAFFIC if the sample is empty."""
        records = self.records.scan_records(model, *period, omit=_UNUSED_FIELDS)
        sample = sample_traffic(_iter_while_active(records, is_active), max_rows, get_exclusion)
        if not sample.records:
            advice = "Recording is off: set --record-rate." * (not self.settings.record_rate)
            message = f"`{model[:100]}` has no usable records {period.describe()}."
            raise NotFound("NO_TRAFFIC", " ".join([message, *(sample.list_notes() or [advice])]).strip())
        return sample

    def create_dataset(
        self, model: str, period: Period, max_rows: int, is_active: IsActive, title: str = "traffic"
    ) -> records_pb2.TrafficDataset:
        """`title` starts the data set's name, which is part of its id."""
        get_exclusion = self._make_exclusion()
        while True:
            sample = self.sample_records(model, period, max_rows, get_exclusion, is_active)
            records, notes = self._select_one_format(sample.records), sample.list_notes()
            if skipped_count := len(sample.records) - len(records):
                notes.append(f"Excluded {skipped_count:,} sampled records whose input has another format.")
            if option_count := sum(bool(record.image_options) for record in records):
                notes.append(f"{option_count:,} images were sent with image options, which are not applied.")
            dataset = self._store_records(model, records, title)
            if not self.records.has_deleted_records(model, [(row.request_id, row.time) for row in records]):
                return records_pb2.TrafficDataset(dataset=dataset, notes=notes)
            self.delete_dataset(dataset.id)  # A deletion during the scan could not find this data set.

    def delete_derived_datasets(self, model: str, request_ids: Collection[str]) -> list[str]:
        """Delete the data sets that hold any of `request_ids`, with their results. Return their ids."""
        request_ids = set(request_ids)
        dataset_ids = [
            dataset.info.id
            for dataset in self.datasets.store.list_traffic_datasets()
            if dataset.info.traffic.model_name == model and _may_hold_requests(dataset, request_ids)
        ]
        for dataset_id in dataset_ids:
            self.delete_dataset(dataset_id)
        return dataset_ids

    def delete_expired_datasets(self) -> None:
        """A data set expires with its oldest record."""
        if (datasets := self.datasets.store.list_traffic_datasets()) and (
            policy := self.records.read_policy()
        ):
            for dataset in datasets:
                if dataset.info.traffic.first_time < policy.get_expiry_time() / 1e6:
                    self.delete_dataset(dataset.info.id)

    def delete_dataset(self, dataset_id: str) -> None:
        with suppress(NotFound):  # Another worker has deleted it.
            self.datasets.delete_dataset(dataset_id)

    def _make_exclusion(self) -> GetExclusion:
        min_time, settings = 0.0, self.settings
        if policy := self.records.read_policy():  # The data set must outlive its job.
            expiry_time = policy.get_expiry_time() / 1e6
            margin = min(settings.job_seconds, (time.time() - expiry_time) * _MAX_EXPIRY_MARGIN_FRACTION)
            min_time = expiry_time + margin

        def get_exclusion(record: Record) -> str | None:
            if record.time.timestamp() < min_time:
                return "at the end of the retention period"
            if record.text_pair is not None or record.extra_inputs:
                return "with a second text or other inputs, which a data set cannot hold"
            return None if _is_valid_input(record, settings) else "whose input is invalid or too large"

        return get_exclusion

    def _select_one_format(self, records: list[Record]) -> list[Record]:
        """A data set holds texts, files, or arrays of one layout. Mixed 8-bit arrays become PNG files."""
        if len(set(map(_get_format, records))) > 1:
            records = list(map(_convert_to_file, records))
        ((most_common, _),) = Counter(map(_get_format, records)).most_common(1)
        return [record for record in records if _get_format(record) == most_common]

    def _store_records(self, model: str, records: list[Record], title: str) -> dataset_pb2.Dataset:
        first, last, settings = records[0], records[-1], self.settings
        class_names = sorted({record.label for record in records if record.label})
        label_indices = {name: index for index, name in enumerate(class_names)}
        header = dataset_pb2.DatasetHeader(
            name=f"{title} of {model[:100]}, {format_time(first.time)} to {format_time(last.time)}",
            image_count=len(records),
            class_names=class_names,
            layout=build_layout(first),
            holds_texts=first.text is not None,
        )
        return self.datasets.store.add_dataset(
            Upload(header, settings.max_image_pixels, settings.max_text_chars),
            _iter_chunks(records, label_indices),
            max_bytes=settings.max_upload_bytes,
            quota_bytes=settings.data_quota_bytes,
            traffic=TrafficSource(
                model, [record.request_id for record in records], [row.time.timestamp() for row in records]
            ),
        )


def _iter_while_active(records: Iterable[Record], is_active: IsActive) -> Iterator[Record]:
    for index, record in enumerate(records):
        if index % _RECORDS_PER_CANCELLATION_CHECK == 0 and not is_active():
            raise make_call_ended_error()
        yield record


def _iter_chunks(records: list[Record], label_indices: dict[str, int]) -> Iterator[dataset_pb2.ImageChunk]:
    for batch in batched(records, 1 if records[0].text is None else _TEXTS_PER_CHUNK, strict=False):
        chunk = dataset_pb2.ImageChunk(labels=[label_indices.get(row.label or "", -1) for row in batch])
        for record in batch:
            if record.text is not None:
                chunk.texts.append(record.text)
            elif record.image_shape:
                chunk.pixels = record.image or b""
            else:
                chunk.files.add(name=f"{record.request_id}/{record.row_index}", content=record.image)
        yield chunk


def _is_valid_input(record: Record, settings: Settings) -> bool:
    if record.text is not None:
        return len(record.text) <= settings.max_text_chars
    assert record.image
    if record.image_shape:
        return record.image_dtype == "uint8" or bool(np.isfinite(np.frombuffer(record.image, "<f4")).all())
    try:
        open_image(record.image, settings.max_image_pixels)
    except InvalidImageError:
        return False
    return True


def _get_format(record: Record) -> tuple[bool, tuple[int, ...], str | None]:
    return record.text is None, tuple(record.image_shape or ()), record.image_dtype


def _convert_to_file(record: Record) -> Record:
    shape = tuple(record.image_shape or ())
    if record.image_dtype != "uint8" or len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        return record
    image = encode_png(np.frombuffer(record.image or b"", np.uint8).reshape(shape))
    return record._replace(image=image, image_shape=None, image_dtype=None)


def _may_hold_requests(dataset: StoredDataset, request_ids: set[str]) -> bool:
    try:
        return not request_ids.isdisjoint(dataset.request_ids)
    except NotFound:  # Its index is damaged.
        return True

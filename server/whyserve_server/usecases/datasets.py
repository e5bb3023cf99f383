"""Uploading, listing and deleting data sets."""

from collections.abc import Iterator
from dataclasses import dataclass

from whyserve.v1 import dataset_pb2
from whyserve_server.jobs.runner import JobRunner
from whyserve_server.jobs.status_store import ACTIVE_STATES
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.traffic import is_traffic_id
from whyserve_server.store.upload import Upload


@dataclass(frozen=True)
class DatasetService:
    store: DatasetStore
    runner: JobRunner
    settings: Settings

    def upload_dataset(
        self, parts: Iterator[dataset_pb2.UploadDatasetRequest]
    ) -> dataset_pb2.UploadDatasetResponse:
        header = next(parts, dataset_pb2.UploadDatasetRequest()).header
        dataset = self.store.add_dataset(
            Upload(header, self.settings.max_image_pixels, self.settings.max_text_chars),
            (part.chunk for part in parts),
            max_bytes=self.settings.max_upload_bytes,
            quota_bytes=self.settings.data_quota_bytes,
        )
        return dataset_pb2.UploadDatasetResponse(dataset=dataset)

    def list_datasets(self, include_traffic: bool = True) -> dataset_pb2.ListDatasetsResponse:
        return dataset_pb2.ListDatasetsResponse(
            datasets=[
                dataset.info
                for dataset in self.store.list_datasets()
                if include_traffic or not is_traffic_id(dataset.info.id)
            ],
            used_bytes=self.store.count_used_bytes(),
            quota_bytes=self.settings.data_quota_bytes,
        )

    def delete_dataset(self, dataset_id: str) -> dataset_pb2.DeleteDatasetResponse:
        for job in self.runner.list_jobs():
            if dataset_id in (job.dataset_id, job.reference_id or None) and job.state in ACTIVE_STATES:
                self.runner.cancel(job.id)
        self.store.delete_dataset(dataset_id)
        return dataset_pb2.DeleteDatasetResponse()

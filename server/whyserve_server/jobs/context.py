"""The context of a job function, and the storing of its result. This module runs in the job process."""

import errno
import pkgutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from whyserve_server.errors import Exhausted, NotFound, ServiceError
from whyserve_server.jobs.batches import load_verified_model, open_batch_session
from whyserve_server.runtime.logs import describe_exception
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore

SendReport = Callable[[dict[str, Any]], None]

_PROGRESS_INTERVAL_SECONDS = 0.1  # Smooth enough for a progress bar. Each report is written to a file.


class JobContext:
    """`scratch_directory` starts empty and is deleted when the job ends. Cancellation kills the process."""

    def __init__(self, request: dict[str, Any], send: SendReport, cleanup: ExitStack) -> None:
        self._request, self._send = request, send
        self._last_report = ("", 0.0)
        self.settings = Settings(**request["settings"])
        files = FileStore(self.settings.state, self.settings.storage_options)
        self._datasets, self.results = DatasetStore(files), ResultStore(files)
        self.dataset = self._datasets.get_dataset(request["dataset_id"])
        self.reference_id: str = request["reference_id"]
        self.report_progress("Loading the model")
        self.models = [load_verified_model(*model) for model in request["models"]]
        cleanup.enter_context(open_batch_session(self.settings, self._datasets, self.report_progress))
        self.scratch_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.attachments: dict[str, Path] = {}
        """Files to store with the result, by attachment name."""

    def parse_options[M: Message](self, message_type: type[M]) -> M:
        return message_type.FromString(bytes.fromhex(self._request["options"]))

    def report_progress(self, stage: str, done: int = 0, total: int = 0) -> None:
        """Rate-limited, so it can be called for every batch."""
        last_stage, last_time = self._last_report
        if stage != last_stage or time.monotonic() > last_time + _PROGRESS_INTERVAL_SECONDS:
            self._last_report = (stage, time.monotonic())
            self._send({"progress": [stage, int(done), int(total)]})

    def store_result(self, job_id: str, result: Message, attachments: dict[str, Path] | None = None) -> None:
        dataset_id = self.dataset.info.id
        if self.reference_id:
            self.results.link_reference(self.reference_id, dataset_id, job_id)
        self.results.write_result(dataset_id, job_id, result.SerializeToString(), attachments or {})
        for source_id in filter(None, (dataset_id, self.reference_id)):
            if not self._datasets.has_dataset(source_id):
                if self.reference_id:  # The deletion may have removed the link before the result was written.
                    self.results.link_reference(self.reference_id, dataset_id, job_id)
                self.results.delete_all(source_id)
                raise NotFound("UNKNOWN_DATASET", f"Data set {source_id} was deleted during the job.")
        self.results.evict_oldest(self.settings.result_cache_bytes)


def run_job_request(request: dict[str, Any], send: SendReport) -> None:
    try:
        with ExitStack() as cleanup:
            job = JobContext(request, send, cleanup)
            result = pkgutil.resolve_name(request["target"])(job)
            job.store_result(request["id"], result, job.attachments)
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOSPC:
            error = Exhausted("OUT_OF_ROOM", "The server has too little memory or disk for this job.")
        if isinstance(error, ServiceError):
            send({"error": error.class_name, "reason": error.reason, "message": error.message})
        else:
            send({"fault": describe_exception(error)})
    else:
        send({"done": True})

"""Shares job state between the server processes of one host, as a lock file and a status file per job."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from google.protobuf import json_format

from whyserve.v1 import job_pb2
from whyserve_server.errors import Unavailable
from whyserve_server.runtime.filesystems import translate_store_errors
from whyserve_server.store.files import FileStore

MAX_FINISHED_JOBS = 200  # Listing reads a file for each.
ACTIVE_STATES = (job_pb2.JOB_STATE_QUEUED, job_pb2.JOB_STATE_RUNNING)


class JobStatusStore:
    """Only the holder of a job's lock writes its status. A holder that is killed loses the lock."""

    def __init__(self, store: FileStore) -> None:
        name = f"whyserve-{os.getuid()}-{hashlib.sha256(store.url.encode()).hexdigest()[:16]}"
        self._is_temporary = store.local_directory is None
        self._root = store.local_directory or Path(tempfile.gettempdir(), name)
        self._files = FileStore(str(self._root))

    @translate_store_errors()
    def try_lock(self, job_id: str) -> FileLock | None:
        self._check_root()
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(self._root / f"jobs/{job_id}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock

    def write_status(self, job: job_pb2.Job, error_kind: str = "") -> None:
        status = {"job": json_format.MessageToDict(job), "error_kind": error_kind}
        self._files.write_manifest(f"jobs/{job.id}.json", status)

    def record_heartbeat(self, job_id: str) -> None:
        """Show that the lock holder is running, since a suspended holder keeps its lock."""
        with suppress(OSError):
            os.utime(self._root / f"jobs/{job_id}.json")

    def get_last_heartbeat(self, job_id: str) -> float:
        return self._files.get_modified_time(f"jobs/{job_id}.json")

    def read_status(self, job_id: str) -> tuple[job_pb2.Job, str] | None:
        """Return the last written status and the class name of its error, or None for an unknown job."""
        self._check_root()
        status = (
            self._files.read_manifest(f"jobs/{job_id}.json") if re.fullmatch("[0-9a-f]{24}", job_id) else None
        )
        with suppress(KeyError, TypeError, json_format.ParseError):
            if status:
                return json_format.ParseDict(status["job"], job_pb2.Job()), status["error_kind"]
        return None

    def find_job(self, job_id: str) -> job_pb2.Job | None:
        """Return the job's status. An active job whose lock is free is reported as interrupted."""
        status = self.read_status(job_id)
        if status and status[0].state in ACTIVE_STATES and (lock := self.try_lock(job_id)):
            try:
                status = self.read_status(job_id)  # It may have ended just before the lock was released.
            finally:
                lock.release()
            if status and (job := status[0]).state in ACTIVE_STATES:
                job.state, job.error_reason = job_pb2.JOB_STATE_FAILED, "JOB_INTERRUPTED"
                job.error_message = "The server stopped during the job."
        return status[0] if status else None

    def list_jobs(self) -> list[job_pb2.Job]:
        """Return the jobs, newest first."""
        jobs = (self.find_job(path.stem) for path in self._root.glob("jobs/*.json"))
        return sorted((job for job in jobs if job), key=lambda job: -job.created_at)

    def delete_old_jobs(self) -> None:
        if len(list(self._root.glob("jobs/*.json"))) <= MAX_FINISHED_JOBS:
            return
        for job in [job for job in self.list_jobs() if job.state not in ACTIVE_STATES][MAX_FINISHED_JOBS:]:
            for extension in ("json", "lock", "cancel"):
                self._files.delete_file(f"jobs/{job.id}.{extension}")

    def get_cancel_path(self, job_id: str) -> Path:
        """Return the path whose existence tells the lock holder and the job process to stop."""
        return self._root / f"jobs/{job_id}.cancel"

    def _check_root(self) -> None:
        with suppress(FileNotFoundError):
            if self._is_temporary and self._root.lstat().st_uid != os.getuid():
                raise Unavailable("BAD_STATE_FOLDER", "The server's job directory belongs to another user.")

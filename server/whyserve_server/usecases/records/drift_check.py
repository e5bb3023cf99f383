"""The scheduled drift check. One worker runs it and stores the outcome, which every worker exports."""

import hashlib
import json
import logging
import math
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

from whyserve.calls.jobs import TRAFFIC_PREFIX
from whyserve.v1 import drift_pb2
from whyserve_server.errors import InvalidInput, ServiceError
from whyserve_server.jobs.status_store import JobStatusStore
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.runtime.settings import Settings
from whyserve_server.store.files import FileStore
from whyserve_server.usecases.explain_text.service import IsActive
from whyserve_server.usecases.jobs import JobService
from whyserve_server.usecases.records.periods import Period, parse_period
from whyserve_server.usecases.records.traffic import TrafficService

log = logging.getLogger(__name__)

_RETRY_SECONDS = 300.0
_SIGNIFICANCE = 0.001  # The lowest allowed, since the test is repeated.
_VALIDATION_HORIZON = timedelta(days=3650)
_LOCK_NAME = "drift-check"
_TOO_LITTLE_DATA_REASONS = ("NO_TRAFFIC", "TOO_FEW_IMAGES")


class Status(StrEnum):
    NO_DRIFT = "no_drift"
    DRIFT = "drift"
    NOT_MEASURED = "not_measured"
    FAILED = "failed"


@dataclass
class _Outcome:
    """`end_time` is a Unix time in seconds. `dataset_ids` are the data sets that the check created."""

    status: Status = Status.NOT_MEASURED
    end_time: float = 0.0
    dataset_ids: list[str] = field(default_factory=list)


class DriftChecker:
    def __init__(
        self,
        traffic: TrafficService,
        jobs: JobService,
        files: FileStore,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        self._traffic, self._jobs, self._files = traffic, jobs, files
        self._settings, self._metrics, self._start_time = settings, metrics, time.time()
        self._references = settings.drift_references or {}
        for model, reference in self._references.items():
            _validate_reference(model, reference, settings.drift_window)

    def run_due_checks(self, is_active: IsActive) -> None:
        """The lock excludes this host's other workers. Other hosts skip a check whose outcome is stored."""
        if not any(map(self._is_due, self._references)):
            return
        if lock := JobStatusStore(self._files).try_lock(_LOCK_NAME):
            try:
                for model in filter(self._is_due, self._references):
                    self._run_check(model, is_active)
            finally:
                lock.release()

    def update_metrics(self) -> None:
        """An outcome that is overdue or cannot be read is exported as a failure."""
        settings = self._settings
        max_age = settings.drift_interval_seconds + settings.job_seconds * len(self._references)
        for model in self._references:
            try:
                outcome = self._read_outcome(model)
            except ServiceError:
                outcome = _Outcome(Status.FAILED)
            if time.time() - (outcome.end_time or self._start_time) > max_age:
                outcome.status = Status.FAILED
            for status in Status:
                self._metrics.drift_check_status.labels(model, status).set(status is outcome.status)

    def _is_due(self, model: str) -> bool:
        outcome, interval = self._read_outcome(model), self._settings.drift_interval_seconds
        interval = min(interval, _RETRY_SECONDS if outcome.status is Status.FAILED else math.inf)
        return time.time() >= outcome.end_time + interval

    def _run_check(self, model: str, is_active: IsActive) -> None:
        previous, outcome = self._read_outcome(model), _Outcome()
        fields: dict[str, Any] = {"model": model}
        try:
            reference_id, dataset_id = self._create_datasets(model, outcome, is_active)
            fields |= {"reference": reference_id, "data": dataset_id}
            request = drift_pb2.CompareDataRequest(
                model={"name": model},
                reference_id=reference_id,
                dataset_id=dataset_id,
                options={"significance": _SIGNIFICANCE},
            )
            for response in self._jobs.compare_data(request, None, is_active):
                if response.HasField("result"):
                    outcome.status = _get_status(response.result)
        except ServiceError as error:  # Its message may quote the data.
            outcome.status = (
                Status.NOT_MEASURED if error.reason in _TOO_LITTLE_DATA_REASONS else Status.FAILED
            )
            fields["reason"] = error.reason
        except Exception as error:
            outcome.status, fields["reason"] = Status.FAILED, type(error).__name__
        if not is_active():  # The server is stopping, and the next one repeats the check.
            return
        outcome.end_time = time.time()
        level = logging.INFO if outcome.status is Status.NO_DRIFT else logging.WARNING
        log.log(level, "drift check", extra={"fields": fields | {"status": outcome.status}})
        self._files.write_manifest(self._get_file_name(model), vars(outcome))
        for dataset_id in set(previous.dataset_ids) - set(outcome.dataset_ids):
            self._traffic.delete_dataset(dataset_id)

    def _create_datasets(self, model: str, outcome: _Outcome, is_active: IsActive) -> tuple[str, str]:
        """Return the ids of the reference and of the current data."""

        def create_dataset(period: Period) -> str:
            # The next check deletes it, so the title keeps it apart from users' data sets.
            result = self._traffic.create_dataset(
                model, period, self._settings.traffic_max_rows, is_active, "drift check"
            )
            outcome.dataset_ids.append(result.dataset.id)
            return result.dataset.id

        reference, now = self._references[model], datetime.now(UTC)
        start = parse_period(self._settings.drift_window, now).start or now
        if not reference.startswith(TRAFFIC_PREFIX):
            return reference, create_dataset(Period(start))
        period = parse_period(reference.removeprefix(TRAFFIC_PREFIX), now)
        # Rows that are on both sides would hide drift.
        return create_dataset(period), create_dataset(Period(max(start, period.end or now)))

    def _read_outcome(self, model: str) -> _Outcome:
        match self._files.read_manifest(self._get_file_name(model)):
            case {"status": str(status), "end_time": float(end_time), "dataset_ids": list(dataset_ids)} if (
                status in Status
            ):
                return _Outcome(Status(status), end_time, dataset_ids)
        return _Outcome()

    def _get_file_name(self, model: str) -> str:
        """An outcome applies only to the settings that it was measured with."""
        key = json.dumps([model, self._references[model], self._settings.drift_window])
        return f"drift_checks/{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _get_status(result: drift_pb2.Drift) -> Status:
    if result.drift_detected:
        return Status.DRIFT
    return Status.NO_DRIFT if result.has_enough_rows else Status.NOT_MEASURED


def _get_reference_end(reference: str, now: datetime) -> datetime | None:
    if not reference.startswith(TRAFFIC_PREFIX):
        return None
    return parse_period(reference.removeprefix(TRAFFIC_PREFIX), now).end


def _validate_reference(model: str, reference: str, window: str) -> None:
    """Reject a reference that would never end before the window starts."""
    later = datetime.now(UTC) + _VALIDATION_HORIZON
    start, end = parse_period(window, later).start, _get_reference_end(reference, later)
    if not (re.fullmatch("[0-9a-f]{32}", reference) or (start and end and end <= start)):
        raise InvalidInput(
            "BAD_OPTION",
            f"`drift_references` of `{model}` must be a data set id, or traffic that ends before "
            f"`drift_window` ({window}) starts, such as traffic:14d..7d; got {reference[:100]!r}.",
        )

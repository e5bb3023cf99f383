"""The services of one worker process, shared by its transports."""

import functools
import logging
import threading
from collections.abc import Callable

import psutil

from whyserve.v1.model_pb2 import ListModelsResponse
from whyserve_server.api.access import AccessController
from whyserve_server.api.admission import AdmissionController
from whyserve_server.api.call import Call
from whyserve_server.api.explanation_json import serialize_explanation
from whyserve_server.api.transfers import CHECK_INTERVAL_SECONDS, TransferMonitor
from whyserve_server.jobs.runner import JobRunner
from whyserve_server.runtime.metrics import Metrics
from whyserve_server.runtime.settings import Settings
from whyserve_server.serving.backend import Backend
from whyserve_server.serving.config_watcher import ConfigWatcher
from whyserve_server.serving.loading import load_any_model, load_model
from whyserve_server.serving.poller import ModelPoller
from whyserve_server.serving.predicting.capacity import get_worker_capacity
from whyserve_server.serving.predicting.local import LocalPredictor
from whyserve_server.serving.registry import ModelRegistry
from whyserve_server.serving.sources import open_model_source
from whyserve_server.serving.tf_serving.backend import TfServingBackend
from whyserve_server.serving.warm_up import VersionWarmer
from whyserve_server.store.datasets import DatasetStore
from whyserve_server.store.files import FileStore
from whyserve_server.store.records.store import RecordStore
from whyserve_server.usecases.datasets import DatasetService
from whyserve_server.usecases.drift import DriftMetrics
from whyserve_server.usecases.explain_image import ImageService
from whyserve_server.usecases.explain_text.service import TextService
from whyserve_server.usecases.jobs import JobService
from whyserve_server.usecases.predict.service import PredictService
from whyserve_server.usecases.recording.recorder import Recorder
from whyserve_server.usecases.records.drift_check import DriftChecker
from whyserve_server.usecases.records.on_demand import RecordExplainer
from whyserve_server.usecases.records.service import RecordService
from whyserve_server.usecases.records.traffic import TrafficService

log = logging.getLogger(__name__)

_REPLACED_IDLE_SECONDS = 2.0
_REMOTE_REPLACED_IDLE_SECONDS = 60.0  # TF-Serving may still serve the replaced version.
_TRAFFIC_EXPIRY_INTERVAL_SECONDS = 60.0
_DRIFT_POLL_SECONDS = 5.0
_CPU_BOUND_SLOTS = 2  # Calls share the GIL, so more would starve the thread that accepts calls.
_LIGHT_CALL_SLOTS = 32  # Short calls, and calls that wait for TF-Serving, rarely hold the GIL.
_RESERVED_PREDICTIONS = 64
_SPARE_THREADS = 16  # Threads beyond the admission capacity, which reject excess calls.


class App:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        root = open_model_source(settings)
        load = load_model if settings.tf_serving else load_any_model
        self.registry = ModelRegistry(root, load, self.metrics, settings.max_cached_versions)
        if not settings.tf_serving:
            self.registry.loader.warm_up = VersionWarmer(self.registry, settings).warm_up_version
        idle_seconds = _REMOTE_REPLACED_IDLE_SECONDS if settings.tf_serving else _REPLACED_IDLE_SECONDS
        self.poller = ModelPoller(self.registry, self.metrics, settings.max_warm_models, idle_seconds)
        self._config_watcher = ConfigWatcher(self.registry, settings)
        self.backend = (
            TfServingBackend(self.registry, settings)
            if settings.tf_serving
            else Backend(self.registry, LocalPredictor(self.registry, settings))
        )
        self.access = AccessController(settings)
        create_controller = functools.partial(
            AdmissionController,
            settings.max_open_calls,
            settings.max_running_calls or (_LIGHT_CALL_SLOTS if settings.tf_serving else _CPU_BOUND_SLOTS),
            settings.max_wait_seconds,
            max_waiting_bytes=4 * settings.max_message_bytes,  # A few of the largest requests may wait.
            short_slots=settings.max_running_calls or _LIGHT_CALL_SLOTS,
        )
        self.prediction_calls = create_controller(reserved_count=_RESERVED_PREDICTIONS)
        self.calls = create_controller()
        self.streams = AdmissionController(settings.max_streams, settings.max_streams)
        self._controllers = (self.prediction_calls, self.calls, self.streams)
        get_worker_capacity(settings.max_run_bytes).count_running_calls = self._count_running_calls
        self.max_call_threads = sum(item.max_open_count for item in self._controllers) + _SPARE_THREADS
        self.transfers = TransferMonitor(settings)

        files = FileStore(settings.state, settings.storage_options)
        store, self._runner = DatasetStore(files), JobRunner(settings, files, self.metrics)
        use_class_names = settings.metrics_class_names or not settings.requires_credential
        self.drift = DriftMetrics(self.metrics, use_class_names=use_class_names)
        self.texts = TextService(self.backend, settings, self.metrics.observe_stage, self.drift)
        self.images = ImageService(self.backend, files, settings, self.drift)
        self.predictions = PredictService(self.backend, self.texts, self.images, self.drift, settings)
        self.records = RecordStore(files)
        self.recorder = Recorder(self.records, self.backend, settings, self.metrics)
        self.datasets = DatasetService(store, self._runner, settings)
        self.jobs = JobService(self.backend, store, self._runner, settings)
        self.traffic = TrafficService(self.records, self.datasets, settings)
        explainer = RecordExplainer(self.backend, self.texts, self.images, serialize_explanation)
        self.record_service = RecordService(
            self.records, self.recorder, self.traffic, explainer, self.backend, settings
        )
        self.drift_checker = DriftChecker(self.traffic, self.jobs, files, settings, self.metrics)
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []

    def _count_running_calls(self) -> int:
        return sum(item.open_count - item.waiting_count for item in (self.prediction_calls, self.calls))

    def start(self) -> None:
        """Load the models, then start the periodic background tasks."""
        self.poller.poll_root(require_stable=False)
        self._schedule_periodic_task(self.poll_models, "model root poll failed")
        self._schedule_periodic_task(
            self.access.reload_callers, "access file reload failed; keeping the previous callers"
        )
        self._schedule_periodic_task(self._sample_load, "load sampling failed")
        self._schedule_periodic_task(
            self.transfers.enforce_limits, "transfer limit check failed", CHECK_INTERVAL_SECONDS
        )
        self._schedule_periodic_task(self.predictions.drift_recorder.flush_pending, "drift recording failed")
        self._schedule_periodic_task(
            self.traffic.delete_expired_datasets,
            "expiry of traffic data sets failed",
            _TRAFFIC_EXPIRY_INTERVAL_SECONDS,
        )
        if self.settings.drift_references:
            self._start_drift_checks()
        self.recorder.start()

    def _start_drift_checks(self) -> None:
        """Two threads, so that the metric reports a check that hangs."""
        checker, interval = self.drift_checker, min(_DRIFT_POLL_SECONDS, self.settings.drift_interval_seconds)
        run_checks = functools.partial(checker.run_due_checks, lambda: not self._closing.is_set())
        checker.update_metrics()
        self._schedule_periodic_task(run_checks, "drift check failed", interval)
        self._schedule_periodic_task(checker.update_metrics, "drift metrics update failed", interval)

    def poll_models(self) -> None:
        self._config_watcher.poll_file()
        self.poller.poll_root()

    def list_models(self, call: Call) -> ListModelsResponse:
        """Return the models that the caller may use."""
        models = self.backend.list_models(call.deadline)
        if call.is_limited_to_model_root:
            models = [info for info in models if info.model.name in self.registry]
        return ListModelsResponse(models=models)

    def _sample_load(self) -> None:
        """Update the load gauges. Per-call updates would cost more than the rest of the pipeline."""
        open_count = sum(controller.open_count for controller in self._controllers)
        self.metrics.calls_in_flight.set(open_count + self.transfers.count_requests())
        self.metrics.calls_waiting.set(self.prediction_calls.waiting_count + self.calls.waiting_count)
        self.metrics.worker_memory.set(psutil.Process().memory_info().rss)

    def _schedule_periodic_task(
        self, task: Callable[[], None], error_message: str, interval_seconds: float | None = None
    ) -> None:
        """Run `task` until `close`, by default every `poll_seconds`. Consecutive failures are logged once."""

        def run_periodically() -> None:
            failing = False
            while not self._closing.wait(interval_seconds or self.settings.poll_seconds):
                try:
                    task()
                    failing = False
                except Exception:
                    if not failing:
                        log.exception(error_message)
                    failing = True

        self._threads.append(threading.Thread(target=run_periodically, daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        self.recorder.close()
        self._closing.set()
        self._runner.close()
        self.backend.close()
        for thread in self._threads:
            thread.join(timeout=5)

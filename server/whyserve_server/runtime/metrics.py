"""Prometheus metrics. Label values never come from unvalidated caller input."""

import functools
import itertools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

# From an LRP explanation of a short text, at a fraction of a millisecond, to a batch by deletion.
CALL_BUCKETS = (1e-4, 2e-4, 3e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
STAGE_BUCKETS = (2.5e-5, 5e-5, *CALL_BUCKETS)
JOB_BUCKETS = (1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
CONFIDENCE_BUCKETS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
JOB_KINDS = ("audit", "compare", "drift", "prune", "repair")


class Metrics:
    """One server's metrics. Thread-safe.

    Under the supervisor they are backed by files, which it aggregates over live and dead workers.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = functools.partial(Counter, namespace="whyserve", registry=self.registry)
        histogram = functools.partial(Histogram, namespace="whyserve", registry=self.registry)
        gauge = functools.partial(Gauge, namespace="whyserve", registry=self.registry)

        self.calls = counter("calls", "Finished calls.", ["rpc", "model", "code"])
        self.call_seconds = histogram(
            "call_seconds", "Latency of successful calls.", ["rpc", "model"], buckets=CALL_BUCKETS
        )
        stages = histogram("stage_seconds", "Latency of each call stage.", ["stage"], buckets=STAGE_BUCKETS)
        self._stage = functools.cache(stages.labels)
        self.model_loads = counter("model_loads", "Attempts to load a version.", ["model", "outcome"])
        self.model_version = gauge(
            "model_version", "The served version; -1 for none.", ["model"], multiprocess_mode="livemin"
        )
        self.model_problem = gauge(
            "model_problem",
            "1 while the highest version cannot be used.",
            ["model"],
            multiprocess_mode="livemax",
        )
        self.calls_in_flight = gauge("calls_in_flight", "Open calls.", multiprocess_mode="livesum")
        self.calls_waiting = gauge("calls_waiting", "Queued calls.", multiprocess_mode="livesum")
        self.worker_memory = gauge(
            "worker_memory_bytes", "Resident memory of the largest worker.", multiprocess_mode="livemax"
        )
        self.jobs = counter("jobs", "Job requests, by outcome.", ["kind", "outcome"])
        self.job_seconds = histogram("job_seconds", "Job duration.", ["kind"], buckets=JOB_BUCKETS)
        self.jobs_active = gauge("jobs_active", "Running or queued jobs.", multiprocess_mode="livesum")
        self.predictions = counter("predictions", "Predictions, by predicted class.", ["model", "class"])
        self.confidence = histogram(
            "confidence", "Probability of the predicted class.", ["model"], buckets=CONFIDENCE_BUCKETS
        )
        self.texts = counter("texts", "Texts read with a known tokenizer.", ["model"])
        self.truncated_texts = counter("truncated_texts", "Truncated texts.", ["model"])
        self.words = counter("words", "Words that the model read or its tokenizer dropped.", ["model"])
        self.unknown_words = counter("unknown_words", "Out-of-vocabulary words.", ["model"])
        self.records_written = counter("records_written", "Records written to the store.")
        self.records_dropped = counter("records_dropped", "Records that were never written.", ["reason"])
        self.records_evicted = counter("records_evicted", "Records and labels deleted for the quota.")
        self.drift_check_status = gauge(
            "drift_check_status",
            "1 for the outcome of the latest scheduled drift check.",
            ["model", "status"],
            multiprocess_mode="livemax",
        )
        # Initialize at 0: Prometheus sees no increase in a counter that first appears at 1.
        for labels in itertools.product(JOB_KINDS, ("done", "cached", "failed", "cancelled")):
            self.jobs.labels(*labels)
        for reason in ("buffer_full", "store_failed", "unreadable"):
            self.records_dropped.labels(reason)

    def observe_stage(self, stage: str, seconds: float) -> None:
        self._stage(stage).observe(seconds)

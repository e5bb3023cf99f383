"""Stops waiting for explanations early enough to return the prediction before its deadline."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

from whyserve_server.errors import DeadlineExceeded, Exhausted, ServiceError
from whyserve_server.serving.predicting.predictor import Caller

log = logging.getLogger(__name__)
type Work[T] = Callable[[float | None, Callable[[], bool]], Iterable[T]]
"""Takes (deadline, is_active) and yields results."""

# Time reserved for sending the response: a fraction of the remaining time, with a minimum for busy workers.
_RESPONSE_TIME_FRACTION, _MIN_RESPONSE_SECONDS = 0.1, 0.025
_MAX_OVERDUE = 2  # Per model. Overdue work has released its admission slot, so only this bounds it.


class DeadlineExecutor:
    """A forward pass cannot be interrupted, so work with a deadline runs in a separate thread."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "explain")
        self._overdue, self._lock = Counter[str](), threading.Lock()

    def collect_results[T](
        self, model: str, work: Work[T], caller: Caller
    ) -> tuple[list[T], ServiceError | None]:
        """Return (the results that `work` yields in time, the error that stopped it or None)."""
        results, abandoned = list[T](), threading.Event()

        def run_work(deadline: float | None) -> ServiceError | None:
            try:
                for result in work(deadline, lambda: not abandoned.is_set() and caller.is_active()):
                    results.append(result)
            except ServiceError as error:
                return error
            except Exception:
                log.exception("explaining failed", extra={"fields": {"request_id": caller.request_id}})
                message = f"Internal error. See request id {caller.request_id} in the server's log."
                return ServiceError("INTERNAL", message)
            return None

        if caller.deadline is None:
            return results, run_work(None)
        seconds = caller.deadline - time.monotonic()
        if (seconds := seconds - max(seconds * _RESPONSE_TIME_FRACTION, _MIN_RESPONSE_SECONDS)) <= 0:
            return [], make_timeout_error()
        if self._overdue[model] >= _MAX_OVERDUE:
            return [], make_overload_error()
        task = self._threads.submit(run_work, time.monotonic() + seconds)
        if wait([task], seconds).done:
            return results, task.result()
        abandoned.set()
        self._update_overdue_count(model, 1)
        task.add_done_callback(lambda _: self._update_overdue_count(model, -1))
        return results.copy(), make_timeout_error()

    def _update_overdue_count(self, model: str, change: int) -> None:
        with self._lock:
            self._overdue[model] += change


def make_timeout_error() -> DeadlineExceeded:
    return DeadlineExceeded("DEADLINE_EXCEEDED", "The explanation did not finish before the deadline.")


def make_overload_error() -> Exhausted:
    return Exhausted("OVERLOADED", "Explanations were skipped due to overload. Retry with backoff.")

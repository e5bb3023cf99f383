"""Detects a frozen process by its missing heartbeats."""

import time

HEARTBEAT_TIMEOUT_SECONDS = 30.0
"""Thirty missed heartbeats. A process under heavy load, or loading a model, misses a few."""
HEARTBEAT_SECONDS = 1.0


class HeartbeatMonitor:
    """Measures how long a heartbeat value has been unchanged, counting only the time that it was observed."""

    def __init__(self) -> None:
        self._last_heartbeat: object = None
        self._last_check_time = time.monotonic()
        self.stalled_seconds = 0.0

    def has_timed_out(self, heartbeat: object) -> bool:
        now = time.monotonic()
        # A long gap means that the monitor was suspended too, as when a container is paused.
        observed_seconds = min(now - self._last_check_time, HEARTBEAT_SECONDS)
        self.stalled_seconds = (
            self.stalled_seconds + observed_seconds if heartbeat == self._last_heartbeat else 0.0
        )
        self._last_heartbeat, self._last_check_time = heartbeat, now
        return self.stalled_seconds > HEARTBEAT_TIMEOUT_SECONDS

"""The time budget of a pruning job."""

import math
import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Budget:
    """`seconds` is CPU time, so that machine load does not affect the result.

    The budget also expires linearly over `wall_seconds`, so that an overloaded machine still returns a
    result.
    """

    seconds: float
    wall_seconds: float = math.inf
    start_times: tuple[float, float] = field(default_factory=lambda: (time.process_time(), time.monotonic()))

    @property
    def elapsed_seconds(self) -> float:
        scaled_wall_seconds = (time.monotonic() - self.start_times[1]) / self.wall_seconds * self.seconds
        return max(time.process_time() - self.start_times[0], scaled_wall_seconds)

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - self.elapsed_seconds

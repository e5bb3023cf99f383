"""What all benchmarks share: the result row, and timing that is fair to both sides."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PRETRAINED = Path(os.environ.get("WHYSERVE_PRETRAINED", "out/pretrained/models"))
"""A model root with pretrained models, such as `flowers`."""


@dataclass(frozen=True)
class Row:
    """`baseline` is the peer's value in the same unit, if there is one."""

    measure: str
    case: str
    value: float
    baseline: float | None
    unit: str

    @property
    def ratio(self) -> float | None:
        return None if self.baseline is None else self.value / self.baseline


def measure_seconds(work: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    work()
    return time.perf_counter() - start_time


def time_interleaved(
    functions: Mapping[str, Callable[[Any], object]], inputs: Sequence[Any], block: int = 25
) -> dict[str, np.ndarray]:
    """Milliseconds per input. The functions are interleaved in blocks, so that noise affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for start in range(0, len(inputs), block):
        for name, call in functions.items():
            for item in inputs[start : start + block]:
                start_time = time.perf_counter()
                call(item)
                times[name].append(time.perf_counter() - start_time)
    return {name: 1000 * np.array(values) for name, values in times.items()}


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])

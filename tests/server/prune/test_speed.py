"""The speed-up measurement, with a fake clock."""

from itertools import cycle
from types import SimpleNamespace

import numpy as np

from whyserve_server.usecases.prune import speed


def test_speedup_is_the_ratio_of_minimum_times(monkeypatch):
    elapsed = []
    clock = SimpleNamespace(perf_counter=lambda: sum(elapsed), monotonic=lambda: sum(elapsed))
    monkeypatch.setattr(speed, "time", clock)

    def build_model(*seconds):
        durations = cycle(seconds)
        return SimpleNamespace(
            graph=SimpleNamespace(output=None, run=lambda *_: elapsed.append(next(durations)))
        )

    modality = SimpleNamespace(
        rows=np.arange(10),
        plan_batches=lambda rows: [np.arange(len(rows))],
        runner=SimpleNamespace(build_feeds=lambda *_: {}),
    )
    assert (
        speed.measure_speedup(build_model(90, 6, 7), build_model(50, 40, 30, 2), modality, np.arange(10)) == 3
    )

"""Measures a pruned model's speed-up over the original on this machine."""

import time

import numpy as np

from whyserve_server.classifier.model import Classifier
from whyserve_server.modality.base import Modality

_EXAMPLES, _BATCHES = 512, 3
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 4, 50, 2.0  # The first round optimizes each graph.


def measure_speedup(original: Classifier, pruned: Classifier, modality: Modality, rows: np.ndarray) -> float:
    """Return the ratio of minimum times over interleaved runs. The minimum is robust to other load."""
    rows = np.random.default_rng(0).permutation(rows)[:_EXAMPLES]
    batches = list(modality.plan_batches(rows))
    # Texts are sorted by length, so the middle batches are typical.
    start = max(0, len(batches) - _BATCHES) // 2
    middle = batches[start : start + _BATCHES]
    graphs = [model.graph for model in (original, pruned) if model.graph]
    runs = [
        (graph, modality.runner.build_feeds(modality.rows[rows[indices]], graph))
        for indices in middle
        for graph in graphs
    ]
    min_seconds, deadline = np.full(len(runs), np.inf), time.monotonic() + _SECONDS
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and time.monotonic() > deadline:
            break
        for index, (graph, feeds) in enumerate(runs):
            start_time = time.perf_counter()
            graph.run(graph.output, feeds)
            min_seconds[index] = min(min_seconds[index], time.perf_counter() - start_time)
    return float(min_seconds[::2].sum() / min_seconds[1::2].sum())

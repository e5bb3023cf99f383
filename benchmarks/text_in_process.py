"""Latency from raw text to serialized explanation, compared with one forward pass, and its scaling."""

import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness import Row, time_interleaved
from benchmarks.text_cases import explain_in_process, load_text_model, load_texts

CASES = [
    ("trec_cnn", "trec", "40 filters, ids in, TREC"),
    ("trec_3ch", "trec", "120 filters, TREC"),
    ("imdb_3ch", "imdb", "120 filters, IMDB reviews"),
    ("kim_short", "trec", "300 x 300, TREC"),
    ("kim_long", "imdb", "300 x 300, IMDB reviews"),
]


def _compare_with_forward_pass(name: str, data: str, case: str) -> Row:
    model, sample = load_text_model(name), load_texts(data)[:500]
    feeds = {text: model.runner.preprocessor.create_inputs([text]) for text in sample}
    candidates = {
        "ours": partial(explain_in_process, model),
        "floor": lambda text: model.predict(feeds[text]),
    }
    time_interleaved(candidates, sample[:20])
    times = time_interleaved(candidates, sample[20:])
    medians = [float(np.median(times[side])) for side in candidates]
    return Row("In process, against one forward pass", case, *medians, "ms")


def _measure_peak_kilobytes(function: Callable[[], object]) -> float:
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1000


def _measure_length_scaling(name: str, word_count: int) -> list[Row]:
    model = load_text_model(name)
    reviews = [review.split() for review in load_texts("imdb") if review.count(" ") > word_count][:41]
    calls_by_length = {
        size: lambda review, size=size: explain_in_process(model, " ".join(review[:size]))
        for size in (word_count, word_count // 10)
    }
    memory = [_measure_peak_kilobytes(partial(call, reviews[0])) for call in [*calls_by_length.values()] * 2][
        2:
    ]
    times = time_interleaved(
        {str(size): call for size, call in calls_by_length.items()}, reviews[1:], block=5
    )
    case = f"{name}, {word_count} words against {word_count // 10}"
    return [
        Row(
            "Ten times the text: time",
            case,
            *(float(np.median(durations)) for durations in times.values()),
            "ms",
        ),
        Row("Ten times the text: memory", case, *memory, "kB"),
    ]


def run() -> list[Row]:
    rows = [_compare_with_forward_pass(*case) for case in CASES]
    return rows + _measure_length_scaling("imdb_3ch", 400) + _measure_length_scaling("imdb_avgpool", 250)

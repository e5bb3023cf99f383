"""Evidently's text drift: the ROC AUC of a classifier that separates the two data sets."""

import time

import pandas as pd
from evidently import DataDefinition, Dataset, Report
from evidently.metrics import ValueDrift

from benchmarks.peers import serve_calls


def measure_drift(reference: list[str], current: list[str], options: dict) -> tuple[float, float]:
    """Return the CPU seconds and the drift score. `options` are those of `ValueDrift`."""
    start_time, definition = time.process_time(), DataDefinition(text_columns=["text"])
    datasets = [
        Dataset.from_pandas(pd.DataFrame({"text": texts}), definition) for texts in (current, reference)
    ]
    snapshot = Report([ValueDrift(column="text", **options)]).run(*datasets)
    return time.process_time() - start_time, float(snapshot.dict()["metrics"][0]["value"])


serve_calls(measure_drift)

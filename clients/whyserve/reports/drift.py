"""The sentences about a drift result, shared by the terminal and the HTML report."""

from datetime import UTC, datetime

from whyserve.v1 import drift_pb2


def list_summaries(drift: drift_pb2.Drift) -> list[tuple[str, drift_pb2.DataSummary]]:
    return [("Reference", drift.reference), ("Current", drift.current)]


def describe_verdict(drift: drift_pb2.Drift) -> str:
    test = f"(p = {drift.p_value:.2g}, significance {drift.significance:g})"
    if drift.drift_detected:
        return f"Drift detected {test}."
    if drift.has_enough_rows:
        return f"No drift detected {test}."
    return (
        f"Too few rows to rule out drift: each data set needs {drift.min_rows} distinct rows; the reference "
        f"has {drift.reference.distinct_count:,} and the current data {drift.current.distinct_count:,}."
    )


def describe_rows(summary: drift_pb2.DataSummary) -> str:
    dataset = summary.dataset
    parts = [
        dataset.name or dataset.id,
        f"{dataset.image_count:,} {'texts' if dataset.holds_texts else 'images'}",
    ]
    if summary.distinct_count < dataset.image_count:
        parts.append(f"{summary.distinct_count:,} distinct")
    if summary.tested_count < summary.distinct_count:
        parts.append(f"{summary.tested_count:,} sampled")
    return ", ".join(parts)


def format_accuracy(source: drift_pb2.DataSummary | drift_pb2.DriftPeriod) -> str:
    if not source.HasField("accuracy"):
        return "not measured"
    return f"{source.accuracy.value:.1%} ({format_interval(source.accuracy)})"


def format_interval(accuracy: drift_pb2.MeasuredAccuracy) -> str:
    return f"95% interval {accuracy.lower_bound:.1%} to {accuracy.upper_bound:.1%}, n={accuracy.count:,}"


def format_change(change: drift_pb2.DataChange) -> str:
    name = f'"{change.name}"' if change.kind == "phrase" else change.name
    return f"{change.description}: {name}" if change.description else name


def describe_evidence(drift: drift_pb2.Drift) -> str:
    return (
        f"Mean fraction of a decision's supporting evidence, over {drift.reference.explained_count:,} "
        f"reference and {drift.current.explained_count:,} current decisions. Not tested for significance."
    )


def format_period(period: drift_pb2.DriftPeriod) -> str:
    """Return the start in UTC, to the precision of the period's length."""
    seconds = period.end_time - period.start_time
    time_format = "" if seconds >= 86_400 else " %H:%M" if seconds >= 60 else " %H:%M:%S"
    return datetime.fromtimestamp(period.start_time, UTC).strftime(f"%Y-%m-%d{time_format}")

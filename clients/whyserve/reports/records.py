"""The wording of a record, for the terminal and the page."""

from whyserve.reports.text import TextView, describe_prediction
from whyserve.v1 import records_pb2

_MAX_EXCERPT_CHARS = 100


def format_record_time(record: records_pb2.Record) -> str:
    return f"{record.time[:10]} {record.time[11:19]}"


def describe_recorded_prediction(record: records_pb2.Record) -> str:
    return describe_prediction(record.prediction) if record.prediction.probabilities else "raw tensors"


def describe_call(record: records_pb2.Record) -> str:
    parts = [
        f"{format_record_time(record)} UTC",
        record.rpc,
        f"{record.model.name} version {record.model.version}",
        record.model_hash and f"hash {record.model_hash[:12]}",
        record.label and f"true label: {record.label}",
    ]
    return ", ".join(filter(None, parts))


def list_record_notes(record: records_pb2.Record) -> list[str]:
    if record.explained_on_demand:
        return ["The call had no explanation. The same version computed this one now.", *record.notes]
    is_explained = record.WhichOneof("explanation") is not None
    return ["This explanation was sent with the prediction."] * is_explained + list(record.notes)


def list_raw_values(record: records_pb2.Record) -> list[tuple[str, str]]:
    """Return (name, value) for the inputs and outputs that an explanation does not show."""
    values = [
        (f"Input {name}", value) for name, value in sorted({**record.inputs, **record.input_tensors}.items())
    ]
    values += [(f"Output {name}", value) for name, value in sorted(record.output_tensors.items())]
    if record.HasField("text") and not record.HasField("text_explanation"):
        texts = [("Text", record.text), ("Second text", record.text_pair)]
        return texts[: 1 + record.HasField("text_pair")] + values
    return values


def build_text_view(record: records_pb2.Record) -> TextView:
    pair = record.text_pair if record.HasField("text_pair") else None
    return TextView.from_response(record.text, pair, record.text_explanation)


def format_excerpt(record: records_pb2.Record) -> str:
    return record.text[:_MAX_EXCERPT_CHARS] + "…" * (len(record.text) > _MAX_EXCERPT_CHARS)

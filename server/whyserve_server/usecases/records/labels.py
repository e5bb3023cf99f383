"""Validates labels against a model's classes and the records, and attaches them."""

from collections import defaultdict
from collections.abc import Sequence

from whyserve.v1 import records_pb2
from whyserve_server.classifier.class_lookup import find_classes, format_names
from whyserve_server.errors import InvalidInput, NotFound
from whyserve_server.store.records.schema import Label
from whyserve_server.store.records.store import RecordStore

_UNUSED_FIELDS = ("explanation", "outputs", "probabilities", "label")


def attach_labels(
    store: RecordStore, model: str, classes: Sequence[str], labels: Sequence[records_pb2.RecordLabel]
) -> records_pb2.LabelRecordsResponse:
    """Store either every label that identifies one example, or none if any label is invalid."""
    class_names = {label.label: "" for label in labels}
    for label in labels:
        class_names[label.label] = class_names[label.label] or _resolve_class(label, classes)
    input_hashes = _read_input_hashes(store, model, {label.request_id for label in labels})
    accepted: dict[tuple[str, int], str] = {}
    unknown, ambiguous = dict[str, None](), dict[str, None]()
    for label in labels:
        rows, name = input_hashes.get(label.request_id, {}), class_names[label.label]
        if any(rows.keys() - {0}) and not label.HasField("row_index"):
            raise InvalidInput(
                "BAD_DATA",
                f"Request {label.request_id} has {len(rows):,} examples, so its label needs a `row_index`.",
            )
        if label.row_index not in rows:
            unknown[label.request_id] = None
        elif len(set(rows[label.row_index])) > 1:
            ambiguous[label.request_id] = None
        elif (other_name := accepted.setdefault((label.request_id, label.row_index), name)) != name:
            raise InvalidInput(
                "BAD_DATA",
                f"Row {label.row_index} of request {label.request_id} must have one label; "
                f"got `{other_name}` and `{name}`.",
            )
    if not accepted and not ambiguous:
        raise NotFound(
            "UNKNOWN_RECORD",
            f"No record of `{model}` matches any of the {len(labels):,} labels. The first is for row "
            f"{labels[0].row_index} of request {labels[0].request_id[:100]!r}.",
        )
    store.add_labels(model, [Label(request_id, name, row) for (request_id, row), name in accepted.items()])
    return records_pb2.LabelRecordsResponse(
        labelled_count=sum(len(input_hashes[request_id][row]) for request_id, row in accepted),
        unknown_request_ids=unknown,
        ambiguous_request_ids=ambiguous,
    )


def _read_input_hashes(
    store: RecordStore, model: str, request_ids: set[str]
) -> dict[str, dict[int, list[int]]]:
    """Return a hash of each call's input, by request id and row index. Retries have equal hashes."""
    hashes = defaultdict[str, dict[int, list[int]]](dict)
    for record in store.scan_records(model, omit=_UNUSED_FIELDS, request_ids=request_ids):
        content = record.text or record.image or repr([array.tolist() for array in record.inputs.values()])
        hashes[record.request_id].setdefault(record.row_index, []).append(hash((content, record.text_pair)))
    return hashes


def _resolve_class(label: records_pb2.RecordLabel, classes: Sequence[str]) -> str:
    if len(matches := find_classes(label.label, classes)) == 1:
        return classes[matches[0]]
    if not matches and not any(name.lstrip("-").isdecimal() for name in classes):
        matches = find_classes(label.label, [str(index) for index in range(len(classes))])
        if matches:
            return classes[matches[0]]
    raise InvalidInput(
        "UNKNOWN_CLASS",
        f"A label must be exactly one of the model's classes ({format_names(classes)}); got "
        f"`{label.label[:100]}` for row {label.row_index} of request {label.request_id[:100]!r}. "
        "No label was attached. For a missing label, leave the cell empty.",
    )

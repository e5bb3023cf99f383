"""Converts stored records to API messages."""

from collections.abc import Mapping

import numpy as np
from google.protobuf import json_format

from whyserve.images.identity import DTYPES
from whyserve.v1 import dataset_pb2, records_pb2
from whyserve_server.store.records.schema import Record
from whyserve_server.usecases.records.periods import format_time

_PIXEL_TYPES = {dtype.name: pixel_type for pixel_type, dtype in DTYPES.items()}
_MAX_TENSOR_VALUES = 1000


def build_record_message(record: Record) -> records_pb2.Record:
    message = records_pb2.Record(
        request_id=record.request_id,
        time=format_time(record.time, "microseconds"),
        row_index=record.row_index,
        model={"name": record.model, "version": record.version},
        model_hash=record.model_hash,
        rpc=record.rpc,
        forced=record.forced,
        text=record.text,
        text_pair=record.text_pair,
        inputs=record.extra_inputs,
        image=record.image,
        layout=build_layout(record),
        label=record.label,
    )
    if record.text is None and record.image is None:
        message.input_tensors.update(_format_tensors(record.inputs))
    if record.predicted_class is None:
        message.output_tensors.update(_format_tensors(record.outputs))
    else:
        message.prediction.class_index = record.predicted_class
        message.prediction.label = record.predicted_label or ""
        message.prediction.probabilities.extend(record.probabilities or ())
    if record.explanation:
        explanation = message.image_explanation if record.text is None else message.text_explanation
        json_format.Parse(record.explanation, explanation, ignore_unknown_fields=True)
        if explanation.prediction.HasField("label_is_on"):
            message.prediction.label_is_on = explanation.prediction.label_is_on
    return message


def build_layout(record: Record) -> dataset_pb2.ArrayLayout | None:
    if record.image_shape is None:
        return None
    return dataset_pb2.ArrayLayout(shape=record.image_shape, type=_PIXEL_TYPES[record.image_dtype or ""])  # type: ignore[arg-type]


def _format_tensors(tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {
        name: np.array2string(array, separator=", ", threshold=_MAX_TENSOR_VALUES)
        for name, array in tensors.items()
    }

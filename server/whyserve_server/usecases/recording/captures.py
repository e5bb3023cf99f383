"""What a call leaves for the recorder. Creating a capture copies nothing: records are built later."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from google.protobuf import json_format

from whyserve.images.identity import DTYPES
from whyserve.v1 import audit_pb2
from whyserve_server.classifier.model import Classifier
from whyserve_server.serving.backend import Backend
from whyserve_server.serving.predicting.predictor import Arrays
from whyserve_server.store.records.schema import Record
from whyserve_server.text.preprocessing import TextInput
from whyserve_server.usecases.explain_text.result import ExplainedText
from whyserve_server.usecases.predict.adapter import Explanation


class CallInfo(NamedTuple):
    """`max_bytes` limits the records of a request that is larger once it is decoded."""

    request_id: str
    time: datetime
    rpc: str
    forced: bool
    backend: Backend
    max_bytes: int

    def create_record(self, model: Classifier, row_index: int, **fields: Any) -> Record:
        return Record(
            *(self.request_id, self.time, model.name, model.version, model.fingerprint),
            *(row_index, self.rpc, model.signature.name, self.forced),
            **fields,
        )


class Capture(ABC):
    __slots__ = ()

    @abstractmethod
    def count_rows(self) -> int: ...

    @abstractmethod
    def count_bytes(self) -> int:
        """Estimate the memory that this holds, without the fixed overhead of each row."""

    @abstractmethod
    def iter_records(self, call: CallInfo) -> Iterator[Record]: ...


@dataclass(slots=True)
class TextCapture(Capture):
    """`results` maps row indices to results. `message_bytes` is the size of the request and the response."""

    results: Mapping[int, ExplainedText]
    extra_inputs: Mapping[str, str]
    serialize: Callable[[Explanation], bytes]
    message_bytes: int

    def count_rows(self) -> int:
        return len(self.results)

    def count_bytes(self) -> int:
        return self.message_bytes + len(self.results) * sum(map(len, self.extra_inputs.values()))

    def iter_records(self, call: CallInfo) -> Iterator[Record]:
        for row_index, result in self.results.items():
            yield call.create_record(
                result.model,
                row_index,
                **get_text_fields(result.item),
                extra_inputs=self.extra_inputs,
                predicted_class=result.verdict.class_index,
                predicted_label=result.verdict.label,
                probabilities=result.probabilities.tolist(),
                explanation=None if result.explanation is None else self.serialize(result),
            )


class FusedCapture(Capture):
    """One text whose outputs come from its explanation. `explanation` is the JSON of `result`.

    The call takes under a millisecond, so keeping all arrays of `result` alive would slow it measurably.
    """

    __slots__ = ("class_index", "explanation", "inputs", "model", "outputs", "probabilities", "text")

    def __init__(self, result: ExplainedText, inputs: Arrays, outputs: Arrays, explanation: bytes) -> None:
        self.model, self.text, self.class_index = result.model, str(result.item), result.verdict.class_index
        self.probabilities, self.inputs, self.outputs = result.probabilities, inputs, outputs
        self.explanation = explanation

    def count_rows(self) -> int:
        return 1

    def count_bytes(self) -> int:
        input_bytes = sum(array.nbytes for array in self.inputs.values()) if self.inputs else 0
        return 2 * len(self.text) + len(self.explanation) + input_bytes

    def iter_records(self, call: CallInfo) -> Iterator[Record]:
        yield call.create_record(
            self.model,
            0,
            text=self.text,
            inputs=self.inputs,
            outputs=self.outputs,
            predicted_class=self.class_index,
            predicted_label=self.model.scoring.classes[self.class_index],
            probabilities=self.probabilities.tolist(),
            explanation=self.explanation,
        )


@dataclass(slots=True)
class ImageCapture(Capture):
    request: audit_pb2.ExplainImageRequest
    response: audit_pb2.ExplainImageResponse
    model: Classifier
    serialize: Callable[[Explanation], bytes]

    def count_rows(self) -> int:
        return 1

    def count_bytes(self) -> int:
        return self.request.ByteSize() + 3 * self.response.ByteSize()  # JSON triples a heat map.

    def iter_records(self, call: CallInfo) -> Iterator[Record]:
        response = audit_pb2.ExplainImageResponse()
        response.CopyFrom(self.response)  # `serialize` modifies it, and the call may still be sending it.
        yield call.create_record(
            self.model,
            0,
            **get_image_fields(self.request),
            predicted_class=response.prediction.class_index,
            predicted_label=response.prediction.label,
            probabilities=list(response.prediction.probabilities),
            explanation=self.serialize(response),
        )


def get_text_fields(item: TextInput) -> dict[str, Any]:
    return {"text": item} if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}


def get_image_fields(request: audit_pb2.ExplainImageRequest) -> dict[str, Any]:
    fields: dict[str, Any] = {"image": request.image}
    if request.HasField("layout"):
        shape = list(request.layout.shape)
        fields |= {"image_shape": shape, "image_dtype": DTYPES[request.layout.type].name}
    if request.options.image.ListFields():
        fields["image_options"] = json_format.MessageToJson(
            request.options.image, preserving_proto_field_name=True, indent=None
        )
    return fields

from whyserve.v1 import audit_pb2 as _audit_pb2
from whyserve.v1 import dataset_pb2 as _dataset_pb2
from whyserve.v1 import job_pb2 as _job_pb2
from whyserve.v1 import model_pb2 as _model_pb2
from whyserve.v1 import text_pb2 as _text_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("request_id", "time", "row_index", "model", "model_hash", "rpc", "forced", "text", "text_pair", "inputs", "image", "layout", "input_tensors", "output_tensors", "prediction", "label", "text_explanation", "image_explanation", "explained_on_demand", "notes")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class InputTensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class OutputTensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    ROW_INDEX_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_HASH_FIELD_NUMBER: _ClassVar[int]
    RPC_FIELD_NUMBER: _ClassVar[int]
    FORCED_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIR_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    INPUT_TENSORS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TENSORS_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    IMAGE_EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    EXPLAINED_ON_DEMAND_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    time: str
    row_index: int
    model: _model_pb2.ModelSpec
    model_hash: str
    rpc: str
    forced: bool
    text: str
    text_pair: str
    inputs: _containers.ScalarMap[str, str]
    image: bytes
    layout: _dataset_pb2.ArrayLayout
    input_tensors: _containers.ScalarMap[str, str]
    output_tensors: _containers.ScalarMap[str, str]
    prediction: _model_pb2.Prediction
    label: str
    text_explanation: _text_pb2.ExplainTextResponse
    image_explanation: _audit_pb2.ExplainImageResponse
    explained_on_demand: bool
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, request_id: _Optional[str] = ..., time: _Optional[str] = ..., row_index: _Optional[int] = ..., model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., model_hash: _Optional[str] = ..., rpc: _Optional[str] = ..., forced: _Optional[bool] = ..., text: _Optional[str] = ..., text_pair: _Optional[str] = ..., inputs: _Optional[_Mapping[str, str]] = ..., image: _Optional[bytes] = ..., layout: _Optional[_Union[_dataset_pb2.ArrayLayout, _Mapping]] = ..., input_tensors: _Optional[_Mapping[str, str]] = ..., output_tensors: _Optional[_Mapping[str, str]] = ..., prediction: _Optional[_Union[_model_pb2.Prediction, _Mapping]] = ..., label: _Optional[str] = ..., text_explanation: _Optional[_Union[_text_pb2.ExplainTextResponse, _Mapping]] = ..., image_explanation: _Optional[_Union[_audit_pb2.ExplainImageResponse, _Mapping]] = ..., explained_on_demand: _Optional[bool] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class FindRecordsRequest(_message.Message):
    __slots__ = ("model_name", "request_id", "period", "limit", "explain", "row_index")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    ROW_INDEX_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    request_id: str
    period: str
    limit: int
    explain: bool
    row_index: int
    def __init__(self, model_name: _Optional[str] = ..., request_id: _Optional[str] = ..., period: _Optional[str] = ..., limit: _Optional[int] = ..., explain: _Optional[bool] = ..., row_index: _Optional[int] = ...) -> None: ...

class FindRecordsResponse(_message.Message):
    __slots__ = ("record", "note")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    record: Record
    note: str
    def __init__(self, record: _Optional[_Union[Record, _Mapping]] = ..., note: _Optional[str] = ...) -> None: ...

class SampleRecordsRequest(_message.Message):
    __slots__ = ("model_name", "period", "limit", "include_labelled")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_LABELLED_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    period: str
    limit: int
    include_labelled: bool
    def __init__(self, model_name: _Optional[str] = ..., period: _Optional[str] = ..., limit: _Optional[int] = ..., include_labelled: _Optional[bool] = ...) -> None: ...

class SampleRecordsResponse(_message.Message):
    __slots__ = ("record", "note")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    record: Record
    note: str
    def __init__(self, record: _Optional[_Union[Record, _Mapping]] = ..., note: _Optional[str] = ...) -> None: ...

class RecordLabel(_message.Message):
    __slots__ = ("request_id", "label", "row_index")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    ROW_INDEX_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    label: str
    row_index: int
    def __init__(self, request_id: _Optional[str] = ..., label: _Optional[str] = ..., row_index: _Optional[int] = ...) -> None: ...

class LabelRecordsRequest(_message.Message):
    __slots__ = ("model_name", "labels")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    labels: _containers.RepeatedCompositeFieldContainer[RecordLabel]
    def __init__(self, model_name: _Optional[str] = ..., labels: _Optional[_Iterable[_Union[RecordLabel, _Mapping]]] = ...) -> None: ...

class LabelRecordsResponse(_message.Message):
    __slots__ = ("labelled_count", "unknown_request_ids", "ambiguous_request_ids")
    LABELLED_COUNT_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    AMBIGUOUS_REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    labelled_count: int
    unknown_request_ids: _containers.RepeatedScalarFieldContainer[str]
    ambiguous_request_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, labelled_count: _Optional[int] = ..., unknown_request_ids: _Optional[_Iterable[str]] = ..., ambiguous_request_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteRecordsRequest(_message.Message):
    __slots__ = ("model_name", "request_ids")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model_name: _Optional[str] = ..., request_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteRecordsResponse(_message.Message):
    __slots__ = ("record_count", "dataset_ids", "unknown_request_ids", "unreadable_files")
    RECORD_COUNT_FIELD_NUMBER: _ClassVar[int]
    DATASET_IDS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    UNREADABLE_FILES_FIELD_NUMBER: _ClassVar[int]
    record_count: int
    dataset_ids: _containers.RepeatedScalarFieldContainer[str]
    unknown_request_ids: _containers.RepeatedScalarFieldContainer[str]
    unreadable_files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, record_count: _Optional[int] = ..., dataset_ids: _Optional[_Iterable[str]] = ..., unknown_request_ids: _Optional[_Iterable[str]] = ..., unreadable_files: _Optional[_Iterable[str]] = ...) -> None: ...

class CreateTrafficDatasetRequest(_message.Message):
    __slots__ = ("model_name", "period", "limit")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    period: str
    limit: int
    def __init__(self, model_name: _Optional[str] = ..., period: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class CreateTrafficDatasetResponse(_message.Message):
    __slots__ = ("job", "result")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    job: _job_pb2.Job
    result: TrafficDataset
    def __init__(self, job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., result: _Optional[_Union[TrafficDataset, _Mapping]] = ...) -> None: ...

class TrafficDataset(_message.Message):
    __slots__ = ("dataset", "notes")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    dataset: _dataset_pb2.Dataset
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, dataset: _Optional[_Union[_dataset_pb2.Dataset, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

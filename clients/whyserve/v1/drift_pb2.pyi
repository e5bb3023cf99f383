from whyserve.v1 import audit_pb2 as _audit_pb2
from whyserve.v1 import dataset_pb2 as _dataset_pb2
from whyserve.v1 import job_pb2 as _job_pb2
from whyserve.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CompareDataRequest(_message.Message):
    __slots__ = ("model", "reference_id", "dataset_id", "options")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_ID_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    reference_id: str
    dataset_id: str
    options: DriftOptions
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., reference_id: _Optional[str] = ..., dataset_id: _Optional[str] = ..., options: _Optional[_Union[DriftOptions, _Mapping]] = ...) -> None: ...

class DriftOptions(_message.Message):
    __slots__ = ("significance", "image", "names", "naming_model")
    SIGNIFICANCE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    NAMING_MODEL_FIELD_NUMBER: _ClassVar[int]
    significance: float
    image: _dataset_pb2.ImageSettings
    names: bool
    naming_model: str
    def __init__(self, significance: _Optional[float] = ..., image: _Optional[_Union[_dataset_pb2.ImageSettings, _Mapping]] = ..., names: _Optional[bool] = ..., naming_model: _Optional[str] = ...) -> None: ...

class CompareDataResponse(_message.Message):
    __slots__ = ("job", "result")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    job: _job_pb2.Job
    result: Drift
    def __init__(self, job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., result: _Optional[_Union[Drift, _Mapping]] = ...) -> None: ...

class Drift(_message.Message):
    __slots__ = ("model", "drift_detected", "has_enough_rows", "min_rows", "p_value", "significance", "reference", "current", "changes", "evidence", "timeline", "notes", "cached")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DRIFT_DETECTED_FIELD_NUMBER: _ClassVar[int]
    HAS_ENOUGH_ROWS_FIELD_NUMBER: _ClassVar[int]
    MIN_ROWS_FIELD_NUMBER: _ClassVar[int]
    P_VALUE_FIELD_NUMBER: _ClassVar[int]
    SIGNIFICANCE_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    CURRENT_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    drift_detected: bool
    has_enough_rows: bool
    min_rows: int
    p_value: float
    significance: float
    reference: DataSummary
    current: DataSummary
    changes: _containers.RepeatedCompositeFieldContainer[DataChange]
    evidence: _containers.RepeatedCompositeFieldContainer[DecisionEvidence]
    timeline: _containers.RepeatedCompositeFieldContainer[DriftPeriod]
    notes: _containers.RepeatedScalarFieldContainer[str]
    cached: bool
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., drift_detected: _Optional[bool] = ..., has_enough_rows: _Optional[bool] = ..., min_rows: _Optional[int] = ..., p_value: _Optional[float] = ..., significance: _Optional[float] = ..., reference: _Optional[_Union[DataSummary, _Mapping]] = ..., current: _Optional[_Union[DataSummary, _Mapping]] = ..., changes: _Optional[_Iterable[_Union[DataChange, _Mapping]]] = ..., evidence: _Optional[_Iterable[_Union[DecisionEvidence, _Mapping]]] = ..., timeline: _Optional[_Iterable[_Union[DriftPeriod, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ..., cached: _Optional[bool] = ...) -> None: ...

class DataSummary(_message.Message):
    __slots__ = ("dataset", "distinct_count", "tested_count", "mean_confidence", "accuracy", "largest_group_count", "most_repeated", "explained_count")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    DISTINCT_COUNT_FIELD_NUMBER: _ClassVar[int]
    TESTED_COUNT_FIELD_NUMBER: _ClassVar[int]
    MEAN_CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    LARGEST_GROUP_COUNT_FIELD_NUMBER: _ClassVar[int]
    MOST_REPEATED_FIELD_NUMBER: _ClassVar[int]
    EXPLAINED_COUNT_FIELD_NUMBER: _ClassVar[int]
    dataset: _dataset_pb2.Dataset
    distinct_count: int
    tested_count: int
    mean_confidence: float
    accuracy: MeasuredAccuracy
    largest_group_count: int
    most_repeated: _audit_pb2.Picture
    explained_count: int
    def __init__(self, dataset: _Optional[_Union[_dataset_pb2.Dataset, _Mapping]] = ..., distinct_count: _Optional[int] = ..., tested_count: _Optional[int] = ..., mean_confidence: _Optional[float] = ..., accuracy: _Optional[_Union[MeasuredAccuracy, _Mapping]] = ..., largest_group_count: _Optional[int] = ..., most_repeated: _Optional[_Union[_audit_pb2.Picture, _Mapping]] = ..., explained_count: _Optional[int] = ...) -> None: ...

class MeasuredAccuracy(_message.Message):
    __slots__ = ("count", "value", "lower_bound", "upper_bound")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
    UPPER_BOUND_FIELD_NUMBER: _ClassVar[int]
    count: int
    value: float
    lower_bound: float
    upper_bound: float
    def __init__(self, count: _Optional[int] = ..., value: _Optional[float] = ..., lower_bound: _Optional[float] = ..., upper_bound: _Optional[float] = ...) -> None: ...

class DataChange(_message.Message):
    __slots__ = ("name", "reference_rate", "current_rate", "kind", "p_value", "examples", "description")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_RATE_FIELD_NUMBER: _ClassVar[int]
    CURRENT_RATE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    P_VALUE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    reference_rate: float
    current_rate: float
    kind: str
    p_value: float
    examples: _containers.RepeatedCompositeFieldContainer[_audit_pb2.Picture]
    description: str
    def __init__(self, name: _Optional[str] = ..., reference_rate: _Optional[float] = ..., current_rate: _Optional[float] = ..., kind: _Optional[str] = ..., p_value: _Optional[float] = ..., examples: _Optional[_Iterable[_Union[_audit_pb2.Picture, _Mapping]]] = ..., description: _Optional[str] = ...) -> None: ...

class DecisionEvidence(_message.Message):
    __slots__ = ("name", "label", "reference_fraction", "current_fraction", "examples")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FRACTION_FIELD_NUMBER: _ClassVar[int]
    CURRENT_FRACTION_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    name: str
    label: str
    reference_fraction: float
    current_fraction: float
    examples: _containers.RepeatedCompositeFieldContainer[_audit_pb2.Picture]
    def __init__(self, name: _Optional[str] = ..., label: _Optional[str] = ..., reference_fraction: _Optional[float] = ..., current_fraction: _Optional[float] = ..., examples: _Optional[_Iterable[_Union[_audit_pb2.Picture, _Mapping]]] = ...) -> None: ...

class DriftPeriod(_message.Message):
    __slots__ = ("start_time", "end_time", "is_reference", "tested_count", "change_rates", "mean_confidence", "accuracy")
    START_TIME_FIELD_NUMBER: _ClassVar[int]
    END_TIME_FIELD_NUMBER: _ClassVar[int]
    IS_REFERENCE_FIELD_NUMBER: _ClassVar[int]
    TESTED_COUNT_FIELD_NUMBER: _ClassVar[int]
    CHANGE_RATES_FIELD_NUMBER: _ClassVar[int]
    MEAN_CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    start_time: float
    end_time: float
    is_reference: bool
    tested_count: int
    change_rates: _containers.RepeatedScalarFieldContainer[float]
    mean_confidence: float
    accuracy: MeasuredAccuracy
    def __init__(self, start_time: _Optional[float] = ..., end_time: _Optional[float] = ..., is_reference: _Optional[bool] = ..., tested_count: _Optional[int] = ..., change_rates: _Optional[_Iterable[float]] = ..., mean_confidence: _Optional[float] = ..., accuracy: _Optional[_Union[MeasuredAccuracy, _Mapping]] = ...) -> None: ...

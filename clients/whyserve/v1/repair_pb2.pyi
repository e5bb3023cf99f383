from whyserve.v1 import audit_pb2 as _audit_pb2
from whyserve.v1 import job_pb2 as _job_pb2
from whyserve.v1 import model_pb2 as _model_pb2
from whyserve.v1 import prune_pb2 as _prune_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RepairModelRequest(_message.Message):
    __slots__ = ("model", "dataset_id", "options")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    dataset_id: str
    options: RepairOptions
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., dataset_id: _Optional[str] = ..., options: _Optional[_Union[RepairOptions, _Mapping]] = ...) -> None: ...

class RepairOptions(_message.Message):
    __slots__ = ("audit", "triggers")
    AUDIT_FIELD_NUMBER: _ClassVar[int]
    TRIGGERS_FIELD_NUMBER: _ClassVar[int]
    audit: _audit_pb2.AuditOptions
    triggers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, audit: _Optional[_Union[_audit_pb2.AuditOptions, _Mapping]] = ..., triggers: _Optional[_Iterable[str]] = ...) -> None: ...

class RepairModelResponse(_message.Message):
    __slots__ = ("job", "chunk", "result")
    JOB_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    job: _job_pb2.Job
    chunk: _prune_pb2.FileChunk
    result: RepairResult
    def __init__(self, job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., chunk: _Optional[_Union[_prune_pb2.FileChunk, _Mapping]] = ..., result: _Optional[_Union[RepairResult, _Mapping]] = ...) -> None: ...

class RepairResult(_message.Message):
    __slots__ = ("model", "repaired", "cached", "dataset_id", "shortcuts", "groups", "worst_group_before", "worst_group_after", "gain_bound", "majority_loss", "protocol", "trials", "training_count", "files", "source_sha256", "notes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REPAIRED_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    SHORTCUTS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    WORST_GROUP_BEFORE_FIELD_NUMBER: _ClassVar[int]
    WORST_GROUP_AFTER_FIELD_NUMBER: _ClassVar[int]
    GAIN_BOUND_FIELD_NUMBER: _ClassVar[int]
    MAJORITY_LOSS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_COUNT_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_SHA256_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    repaired: bool
    cached: bool
    dataset_id: str
    shortcuts: _containers.RepeatedCompositeFieldContainer[RepairedShortcut]
    groups: _containers.RepeatedCompositeFieldContainer[GroupAccuracy]
    worst_group_before: float
    worst_group_after: float
    gain_bound: float
    majority_loss: float
    protocol: str
    trials: _containers.RepeatedCompositeFieldContainer[RepairTrial]
    training_count: int
    files: _containers.RepeatedCompositeFieldContainer[_prune_pb2.ModelFile]
    source_sha256: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., repaired: _Optional[bool] = ..., cached: _Optional[bool] = ..., dataset_id: _Optional[str] = ..., shortcuts: _Optional[_Iterable[_Union[RepairedShortcut, _Mapping]]] = ..., groups: _Optional[_Iterable[_Union[GroupAccuracy, _Mapping]]] = ..., worst_group_before: _Optional[float] = ..., worst_group_after: _Optional[float] = ..., gain_bound: _Optional[float] = ..., majority_loss: _Optional[float] = ..., protocol: _Optional[str] = ..., trials: _Optional[_Iterable[_Union[RepairTrial, _Mapping]]] = ..., training_count: _Optional[int] = ..., files: _Optional[_Iterable[_Union[_prune_pb2.ModelFile, _Mapping]]] = ..., source_sha256: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class RepairedShortcut(_message.Message):
    __slots__ = ("kind", "label", "text")
    KIND_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    label: str
    text: str
    def __init__(self, kind: _Optional[str] = ..., label: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class GroupAccuracy(_message.Message):
    __slots__ = ("name", "kind", "count", "before", "after", "flip_rate_before", "flip_rate_after")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    FLIP_RATE_BEFORE_FIELD_NUMBER: _ClassVar[int]
    FLIP_RATE_AFTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    count: int
    before: float
    after: float
    flip_rate_before: float
    flip_rate_after: float
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., count: _Optional[int] = ..., before: _Optional[float] = ..., after: _Optional[float] = ..., flip_rate_before: _Optional[float] = ..., flip_rate_after: _Optional[float] = ...) -> None: ...

class RepairTrial(_message.Message):
    __slots__ = ("method", "score", "selected")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    SELECTED_FIELD_NUMBER: _ClassVar[int]
    method: str
    score: float
    selected: bool
    def __init__(self, method: _Optional[str] = ..., score: _Optional[float] = ..., selected: _Optional[bool] = ...) -> None: ...

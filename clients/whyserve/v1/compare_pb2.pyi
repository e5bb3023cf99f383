from whyserve.v1 import audit_pb2 as _audit_pb2
from whyserve.v1 import job_pb2 as _job_pb2
from whyserve.v1 import model_pb2 as _model_pb2
from whyserve.v1 import phrases_pb2 as _phrases_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CompareVersionsRequest(_message.Message):
    __slots__ = ("before", "after", "dataset_id", "options")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    before: _model_pb2.ModelSpec
    after: _model_pb2.ModelSpec
    dataset_id: str
    options: _audit_pb2.AuditOptions
    def __init__(self, before: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., after: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., dataset_id: _Optional[str] = ..., options: _Optional[_Union[_audit_pb2.AuditOptions, _Mapping]] = ...) -> None: ...

class CompareVersionsResponse(_message.Message):
    __slots__ = ("job", "result")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    job: _job_pb2.Job
    result: Comparison
    def __init__(self, job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., result: _Optional[_Union[Comparison, _Mapping]] = ...) -> None: ...

class Comparison(_message.Message):
    __slots__ = ("before", "after", "cached", "images", "agreement", "classes", "matched_features", "vanished_features", "appeared_features", "matched_rules", "vanished_rules", "appeared_rules", "examples", "phrase_changes")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    MATCHED_FEATURES_FIELD_NUMBER: _ClassVar[int]
    VANISHED_FEATURES_FIELD_NUMBER: _ClassVar[int]
    APPEARED_FEATURES_FIELD_NUMBER: _ClassVar[int]
    MATCHED_RULES_FIELD_NUMBER: _ClassVar[int]
    VANISHED_RULES_FIELD_NUMBER: _ClassVar[int]
    APPEARED_RULES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    PHRASE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    before: _audit_pb2.Audit
    after: _audit_pb2.Audit
    cached: bool
    images: int
    agreement: float
    classes: _containers.RepeatedCompositeFieldContainer[ClassChange]
    matched_features: _containers.RepeatedCompositeFieldContainer[FeatureMatch]
    vanished_features: _containers.RepeatedScalarFieldContainer[int]
    appeared_features: _containers.RepeatedScalarFieldContainer[int]
    matched_rules: _containers.RepeatedCompositeFieldContainer[RuleMatch]
    vanished_rules: _containers.RepeatedScalarFieldContainer[int]
    appeared_rules: _containers.RepeatedScalarFieldContainer[int]
    examples: _containers.RepeatedCompositeFieldContainer[Disagreement]
    phrase_changes: _containers.RepeatedCompositeFieldContainer[_phrases_pb2.PhraseChange]
    def __init__(self, before: _Optional[_Union[_audit_pb2.Audit, _Mapping]] = ..., after: _Optional[_Union[_audit_pb2.Audit, _Mapping]] = ..., cached: _Optional[bool] = ..., images: _Optional[int] = ..., agreement: _Optional[float] = ..., classes: _Optional[_Iterable[_Union[ClassChange, _Mapping]]] = ..., matched_features: _Optional[_Iterable[_Union[FeatureMatch, _Mapping]]] = ..., vanished_features: _Optional[_Iterable[int]] = ..., appeared_features: _Optional[_Iterable[int]] = ..., matched_rules: _Optional[_Iterable[_Union[RuleMatch, _Mapping]]] = ..., vanished_rules: _Optional[_Iterable[int]] = ..., appeared_rules: _Optional[_Iterable[int]] = ..., examples: _Optional[_Iterable[_Union[Disagreement, _Mapping]]] = ..., phrase_changes: _Optional[_Iterable[_Union[_phrases_pb2.PhraseChange, _Mapping]]] = ...) -> None: ...

class ClassChange(_message.Message):
    __slots__ = ("class_index", "label", "changed", "images_before", "images_after", "lost", "gained", "accuracy_before", "accuracy_after", "new_shortcut", "dropped_shortcut", "holdout_accuracy_before", "holdout_accuracy_after")
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    IMAGES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    IMAGES_AFTER_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    GAINED_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_BEFORE_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_AFTER_FIELD_NUMBER: _ClassVar[int]
    NEW_SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    DROPPED_SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_ACCURACY_BEFORE_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_ACCURACY_AFTER_FIELD_NUMBER: _ClassVar[int]
    class_index: int
    label: str
    changed: bool
    images_before: int
    images_after: int
    lost: int
    gained: int
    accuracy_before: float
    accuracy_after: float
    new_shortcut: bool
    dropped_shortcut: bool
    holdout_accuracy_before: float
    holdout_accuracy_after: float
    def __init__(self, class_index: _Optional[int] = ..., label: _Optional[str] = ..., changed: _Optional[bool] = ..., images_before: _Optional[int] = ..., images_after: _Optional[int] = ..., lost: _Optional[int] = ..., gained: _Optional[int] = ..., accuracy_before: _Optional[float] = ..., accuracy_after: _Optional[float] = ..., new_shortcut: _Optional[bool] = ..., dropped_shortcut: _Optional[bool] = ..., holdout_accuracy_before: _Optional[float] = ..., holdout_accuracy_after: _Optional[float] = ...) -> None: ...

class FeatureMatch(_message.Message):
    __slots__ = ("unit_before", "unit_after", "correlation")
    UNIT_BEFORE_FIELD_NUMBER: _ClassVar[int]
    UNIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    CORRELATION_FIELD_NUMBER: _ClassVar[int]
    unit_before: int
    unit_after: int
    correlation: float
    def __init__(self, unit_before: _Optional[int] = ..., unit_after: _Optional[int] = ..., correlation: _Optional[float] = ...) -> None: ...

class RuleMatch(_message.Message):
    __slots__ = ("rule_before", "rule_after", "overlap", "same_premises")
    RULE_BEFORE_FIELD_NUMBER: _ClassVar[int]
    RULE_AFTER_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_FIELD_NUMBER: _ClassVar[int]
    SAME_PREMISES_FIELD_NUMBER: _ClassVar[int]
    rule_before: int
    rule_after: int
    overlap: float
    same_premises: bool
    def __init__(self, rule_before: _Optional[int] = ..., rule_after: _Optional[int] = ..., overlap: _Optional[float] = ..., same_premises: _Optional[bool] = ...) -> None: ...

class Disagreement(_message.Message):
    __slots__ = ("image", "class_before", "class_after")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    CLASS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    CLASS_AFTER_FIELD_NUMBER: _ClassVar[int]
    image: _audit_pb2.Picture
    class_before: int
    class_after: int
    def __init__(self, image: _Optional[_Union[_audit_pb2.Picture, _Mapping]] = ..., class_before: _Optional[int] = ..., class_after: _Optional[int] = ...) -> None: ...

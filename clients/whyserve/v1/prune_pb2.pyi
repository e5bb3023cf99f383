from whyserve.v1 import dataset_pb2 as _dataset_pb2
from whyserve.v1 import job_pb2 as _job_pb2
from whyserve.v1 import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PruneMethod(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRUNE_METHOD_UNSPECIFIED: _ClassVar[PruneMethod]
    PRUNE_METHOD_AUTO: _ClassVar[PruneMethod]
    PRUNE_METHOD_SIMILARITY: _ClassVar[PruneMethod]
PRUNE_METHOD_UNSPECIFIED: PruneMethod
PRUNE_METHOD_AUTO: PruneMethod
PRUNE_METHOD_SIMILARITY: PruneMethod

class PruneModelRequest(_message.Message):
    __slots__ = ("model", "dataset_id", "options")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    dataset_id: str
    options: PruneOptions
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., dataset_id: _Optional[str] = ..., options: _Optional[_Union[PruneOptions, _Mapping]] = ...) -> None: ...

class PruneOptions(_message.Message):
    __slots__ = ("method", "max_loss", "duplicate_threshold", "complement_threshold", "epochs", "layer", "seed", "image", "trust_labels", "budget_minutes", "max_loss_points")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    MAX_LOSS_FIELD_NUMBER: _ClassVar[int]
    DUPLICATE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    COMPLEMENT_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    TRUST_LABELS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_MINUTES_FIELD_NUMBER: _ClassVar[int]
    MAX_LOSS_POINTS_FIELD_NUMBER: _ClassVar[int]
    method: PruneMethod
    max_loss: float
    duplicate_threshold: float
    complement_threshold: float
    epochs: int
    layer: str
    seed: int
    image: _dataset_pb2.ImageSettings
    trust_labels: bool
    budget_minutes: float
    max_loss_points: float
    def __init__(self, method: _Optional[_Union[PruneMethod, str]] = ..., max_loss: _Optional[float] = ..., duplicate_threshold: _Optional[float] = ..., complement_threshold: _Optional[float] = ..., epochs: _Optional[int] = ..., layer: _Optional[str] = ..., seed: _Optional[int] = ..., image: _Optional[_Union[_dataset_pb2.ImageSettings, _Mapping]] = ..., trust_labels: _Optional[bool] = ..., budget_minutes: _Optional[float] = ..., max_loss_points: _Optional[float] = ...) -> None: ...

class PruneModelResponse(_message.Message):
    __slots__ = ("job", "chunk", "result")
    JOB_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    job: _job_pb2.Job
    chunk: FileChunk
    result: PruneResult
    def __init__(self, job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., chunk: _Optional[_Union[FileChunk, _Mapping]] = ..., result: _Optional[_Union[PruneResult, _Mapping]] = ...) -> None: ...

class FileChunk(_message.Message):
    __slots__ = ("path", "content")
    PATH_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    path: str
    content: bytes
    def __init__(self, path: _Optional[str] = ..., content: _Optional[bytes] = ...) -> None: ...

class PruneResult(_message.Message):
    __slots__ = ("model", "stages", "pruned", "cached", "method", "layer", "dataset_id", "trials", "max_loss", "training_images", "selection_images", "holdout_images", "files", "notes", "holdout_copies", "holdout_loss_bound", "answers_differ", "classes_not_held_out", "source_sha256", "image_handling", "layers", "speedup", "left_whole", "recall", "bytes_before", "bytes_after", "selection_from_holdout", "budget_minutes", "of_texts", "limit_exceeded")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    PRUNED_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    MAX_LOSS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_IMAGES_FIELD_NUMBER: _ClassVar[int]
    SELECTION_IMAGES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_IMAGES_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_COPIES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_LOSS_BOUND_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_DIFFER_FIELD_NUMBER: _ClassVar[int]
    CLASSES_NOT_HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_SHA256_FIELD_NUMBER: _ClassVar[int]
    IMAGE_HANDLING_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    SPEEDUP_FIELD_NUMBER: _ClassVar[int]
    LEFT_WHOLE_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    BYTES_BEFORE_FIELD_NUMBER: _ClassVar[int]
    BYTES_AFTER_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FROM_HOLDOUT_FIELD_NUMBER: _ClassVar[int]
    BUDGET_MINUTES_FIELD_NUMBER: _ClassVar[int]
    OF_TEXTS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_EXCEEDED_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    stages: _containers.RepeatedCompositeFieldContainer[PruneStage]
    pruned: bool
    cached: bool
    method: PruneMethod
    layer: str
    dataset_id: str
    trials: _containers.RepeatedCompositeFieldContainer[PruneTrial]
    max_loss: float
    training_images: int
    selection_images: int
    holdout_images: int
    files: _containers.RepeatedCompositeFieldContainer[ModelFile]
    notes: _containers.RepeatedScalarFieldContainer[str]
    holdout_copies: int
    holdout_loss_bound: float
    answers_differ: bool
    classes_not_held_out: _containers.RepeatedScalarFieldContainer[str]
    source_sha256: str
    image_handling: _dataset_pb2.ImageHandling
    layers: _containers.RepeatedCompositeFieldContainer[PrunedLayer]
    speedup: float
    left_whole: _containers.RepeatedCompositeFieldContainer[LeftWhole]
    recall: _containers.RepeatedCompositeFieldContainer[ClassRecall]
    bytes_before: int
    bytes_after: int
    selection_from_holdout: int
    budget_minutes: float
    of_texts: bool
    limit_exceeded: bool
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., stages: _Optional[_Iterable[_Union[PruneStage, _Mapping]]] = ..., pruned: _Optional[bool] = ..., cached: _Optional[bool] = ..., method: _Optional[_Union[PruneMethod, str]] = ..., layer: _Optional[str] = ..., dataset_id: _Optional[str] = ..., trials: _Optional[_Iterable[_Union[PruneTrial, _Mapping]]] = ..., max_loss: _Optional[float] = ..., training_images: _Optional[int] = ..., selection_images: _Optional[int] = ..., holdout_images: _Optional[int] = ..., files: _Optional[_Iterable[_Union[ModelFile, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ..., holdout_copies: _Optional[int] = ..., holdout_loss_bound: _Optional[float] = ..., answers_differ: _Optional[bool] = ..., classes_not_held_out: _Optional[_Iterable[str]] = ..., source_sha256: _Optional[str] = ..., image_handling: _Optional[_Union[_dataset_pb2.ImageHandling, _Mapping]] = ..., layers: _Optional[_Iterable[_Union[PrunedLayer, _Mapping]]] = ..., speedup: _Optional[float] = ..., left_whole: _Optional[_Iterable[_Union[LeftWhole, _Mapping]]] = ..., recall: _Optional[_Iterable[_Union[ClassRecall, _Mapping]]] = ..., bytes_before: _Optional[int] = ..., bytes_after: _Optional[int] = ..., selection_from_holdout: _Optional[int] = ..., budget_minutes: _Optional[float] = ..., of_texts: _Optional[bool] = ..., limit_exceeded: _Optional[bool] = ...) -> None: ...

class PrunedLayer(_message.Message):
    __slots__ = ("name", "before", "after")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    before: int
    after: int
    def __init__(self, name: _Optional[str] = ..., before: _Optional[int] = ..., after: _Optional[int] = ...) -> None: ...

class LeftWhole(_message.Message):
    __slots__ = ("name", "reason")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    reason: str
    def __init__(self, name: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class ClassRecall(_message.Message):
    __slots__ = ("class_index", "label", "count", "before", "after")
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    class_index: int
    label: str
    count: int
    before: float
    after: float
    def __init__(self, class_index: _Optional[int] = ..., label: _Optional[str] = ..., count: _Optional[int] = ..., before: _Optional[float] = ..., after: _Optional[float] = ...) -> None: ...

class PruneStage(_message.Message):
    __slots__ = ("name", "units", "parameters", "accuracy", "holdout_accuracy", "agreement", "holdout_agreement", "origins")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UNITS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    name: str
    units: int
    parameters: int
    accuracy: float
    holdout_accuracy: float
    agreement: float
    holdout_agreement: float
    origins: _containers.RepeatedCompositeFieldContainer[UnitOrigin]
    def __init__(self, name: _Optional[str] = ..., units: _Optional[int] = ..., parameters: _Optional[int] = ..., accuracy: _Optional[float] = ..., holdout_accuracy: _Optional[float] = ..., agreement: _Optional[float] = ..., holdout_agreement: _Optional[float] = ..., origins: _Optional[_Iterable[_Union[UnitOrigin, _Mapping]]] = ...) -> None: ...

class UnitOrigin(_message.Message):
    __slots__ = ("unit", "duplicates", "complements")
    UNIT_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    COMPLEMENTS_FIELD_NUMBER: _ClassVar[int]
    unit: int
    duplicates: _containers.RepeatedScalarFieldContainer[int]
    complements: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, unit: _Optional[int] = ..., duplicates: _Optional[_Iterable[int]] = ..., complements: _Optional[_Iterable[int]] = ...) -> None: ...

class PruneTrial(_message.Message):
    __slots__ = ("units", "loss", "standard_error", "passed", "parameters", "weak_class", "epochs", "too_uncertain", "loss_bound")
    UNITS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    STANDARD_ERROR_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    WEAK_CLASS_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    TOO_UNCERTAIN_FIELD_NUMBER: _ClassVar[int]
    LOSS_BOUND_FIELD_NUMBER: _ClassVar[int]
    units: int
    loss: float
    standard_error: float
    passed: bool
    parameters: int
    weak_class: str
    epochs: _containers.RepeatedScalarFieldContainer[float]
    too_uncertain: bool
    loss_bound: float
    def __init__(self, units: _Optional[int] = ..., loss: _Optional[float] = ..., standard_error: _Optional[float] = ..., passed: _Optional[bool] = ..., parameters: _Optional[int] = ..., weak_class: _Optional[str] = ..., epochs: _Optional[_Iterable[float]] = ..., too_uncertain: _Optional[bool] = ..., loss_bound: _Optional[float] = ...) -> None: ...

class ModelFile(_message.Message):
    __slots__ = ("path", "sha256")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    path: str
    sha256: str
    def __init__(self, path: _Optional[str] = ..., sha256: _Optional[str] = ...) -> None: ...

from whyserve.v1 import dataset_pb2 as _dataset_pb2
from whyserve.v1 import job_pb2 as _job_pb2
from whyserve.v1 import model_pb2 as _model_pb2
from whyserve.v1 import phrases_pb2 as _phrases_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RuleMethod(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RULE_METHOD_UNSPECIFIED: _ClassVar[RuleMethod]
    RULE_METHOD_ROBUST: _ClassVar[RuleMethod]
    RULE_METHOD_CRED: _ClassVar[RuleMethod]
    RULE_METHOD_OAS: _ClassVar[RuleMethod]

class FeatureKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FEATURE_KIND_UNSPECIFIED: _ClassVar[FeatureKind]
    FEATURE_KIND_UNITS: _ClassVar[FeatureKind]
    FEATURE_KIND_CONCEPTS: _ClassVar[FeatureKind]

class HeatMapMethod(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    HEAT_MAP_METHOD_UNSPECIFIED: _ClassVar[HeatMapMethod]
    HEAT_MAP_METHOD_GRADIENT: _ClassVar[HeatMapMethod]
    HEAT_MAP_METHOD_OCCLUSION: _ClassVar[HeatMapMethod]
RULE_METHOD_UNSPECIFIED: RuleMethod
RULE_METHOD_ROBUST: RuleMethod
RULE_METHOD_CRED: RuleMethod
RULE_METHOD_OAS: RuleMethod
FEATURE_KIND_UNSPECIFIED: FeatureKind
FEATURE_KIND_UNITS: FeatureKind
FEATURE_KIND_CONCEPTS: FeatureKind
HEAT_MAP_METHOD_UNSPECIFIED: HeatMapMethod
HEAT_MAP_METHOD_GRADIENT: HeatMapMethod
HEAT_MAP_METHOD_OCCLUSION: HeatMapMethod

class ExplainGlobalRequest(_message.Message):
    __slots__ = ("model", "dataset_id", "options")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    dataset_id: str
    options: AuditOptions
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., dataset_id: _Optional[str] = ..., options: _Optional[_Union[AuditOptions, _Mapping]] = ...) -> None: ...

class AuditOptions(_message.Message):
    __slots__ = ("method", "max_rules", "layer", "reliance", "seed", "target_label", "image", "trust_labels", "features", "neutral", "names", "vocabulary", "contexts", "naming_model")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    MAX_RULES_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    RELIANCE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TARGET_LABEL_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    TRUST_LABELS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    NEUTRAL_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    NAMING_MODEL_FIELD_NUMBER: _ClassVar[int]
    method: RuleMethod
    max_rules: int
    layer: str
    reliance: bool
    seed: int
    target_label: str
    image: _dataset_pb2.ImageSettings
    trust_labels: bool
    features: FeatureKind
    neutral: _containers.RepeatedCompositeFieldContainer[_phrases_pb2.WordGroup]
    names: bool
    vocabulary: _containers.RepeatedScalarFieldContainer[str]
    contexts: _containers.RepeatedScalarFieldContainer[str]
    naming_model: str
    def __init__(self, method: _Optional[_Union[RuleMethod, str]] = ..., max_rules: _Optional[int] = ..., layer: _Optional[str] = ..., reliance: _Optional[bool] = ..., seed: _Optional[int] = ..., target_label: _Optional[str] = ..., image: _Optional[_Union[_dataset_pb2.ImageSettings, _Mapping]] = ..., trust_labels: _Optional[bool] = ..., features: _Optional[_Union[FeatureKind, str]] = ..., neutral: _Optional[_Iterable[_Union[_phrases_pb2.WordGroup, _Mapping]]] = ..., names: _Optional[bool] = ..., vocabulary: _Optional[_Iterable[str]] = ..., contexts: _Optional[_Iterable[str]] = ..., naming_model: _Optional[str] = ...) -> None: ...

class ExplainGlobalResponse(_message.Message):
    __slots__ = ("job", "result")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    job: _job_pb2.Job
    result: Audit
    def __init__(self, job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., result: _Optional[_Union[Audit, _Mapping]] = ...) -> None: ...

class Audit(_message.Message):
    __slots__ = ("model", "cached", "features", "rules", "quality", "classes", "shortcuts", "shortcuts_checked", "method", "layer", "merged_units", "budget_reached", "dataset", "image_height", "image_width", "notes", "classes_not_searched", "classes_not_held_out", "image_handling", "feature_kind", "errors", "unused_cues", "shortcut_kinds", "confounded", "classes_without_context_search", "phrases", "text", "naming")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    QUALITY_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    SHORTCUTS_FIELD_NUMBER: _ClassVar[int]
    SHORTCUTS_CHECKED_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    MERGED_UNITS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_REACHED_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    IMAGE_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    CLASSES_NOT_SEARCHED_FIELD_NUMBER: _ClassVar[int]
    CLASSES_NOT_HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_HANDLING_FIELD_NUMBER: _ClassVar[int]
    FEATURE_KIND_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    UNUSED_CUES_FIELD_NUMBER: _ClassVar[int]
    SHORTCUT_KINDS_FIELD_NUMBER: _ClassVar[int]
    CONFOUNDED_FIELD_NUMBER: _ClassVar[int]
    CLASSES_WITHOUT_CONTEXT_SEARCH_FIELD_NUMBER: _ClassVar[int]
    PHRASES_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NAMING_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    cached: bool
    features: _containers.RepeatedCompositeFieldContainer[Feature]
    rules: _containers.RepeatedCompositeFieldContainer[Rule]
    quality: Quality
    classes: _containers.RepeatedCompositeFieldContainer[ClassAudit]
    shortcuts: _containers.RepeatedCompositeFieldContainer[Shortcut]
    shortcuts_checked: bool
    method: RuleMethod
    layer: _model_pb2.Layer
    merged_units: int
    budget_reached: bool
    dataset: _dataset_pb2.Dataset
    image_height: int
    image_width: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    classes_not_searched: _containers.RepeatedScalarFieldContainer[str]
    classes_not_held_out: _containers.RepeatedScalarFieldContainer[str]
    image_handling: _dataset_pb2.ImageHandling
    feature_kind: FeatureKind
    errors: Errors
    unused_cues: _containers.RepeatedCompositeFieldContainer[Shortcut]
    shortcut_kinds: _containers.RepeatedScalarFieldContainer[str]
    confounded: _containers.RepeatedCompositeFieldContainer[Shortcut]
    classes_without_context_search: _containers.RepeatedScalarFieldContainer[str]
    phrases: _containers.RepeatedCompositeFieldContainer[_phrases_pb2.Phrase]
    text: _phrases_pb2.TextFindings
    naming: Naming
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., cached: _Optional[bool] = ..., features: _Optional[_Iterable[_Union[Feature, _Mapping]]] = ..., rules: _Optional[_Iterable[_Union[Rule, _Mapping]]] = ..., quality: _Optional[_Union[Quality, _Mapping]] = ..., classes: _Optional[_Iterable[_Union[ClassAudit, _Mapping]]] = ..., shortcuts: _Optional[_Iterable[_Union[Shortcut, _Mapping]]] = ..., shortcuts_checked: _Optional[bool] = ..., method: _Optional[_Union[RuleMethod, str]] = ..., layer: _Optional[_Union[_model_pb2.Layer, _Mapping]] = ..., merged_units: _Optional[int] = ..., budget_reached: _Optional[bool] = ..., dataset: _Optional[_Union[_dataset_pb2.Dataset, _Mapping]] = ..., image_height: _Optional[int] = ..., image_width: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ..., classes_not_searched: _Optional[_Iterable[str]] = ..., classes_not_held_out: _Optional[_Iterable[str]] = ..., image_handling: _Optional[_Union[_dataset_pb2.ImageHandling, _Mapping]] = ..., feature_kind: _Optional[_Union[FeatureKind, str]] = ..., errors: _Optional[_Union[Errors, _Mapping]] = ..., unused_cues: _Optional[_Iterable[_Union[Shortcut, _Mapping]]] = ..., shortcut_kinds: _Optional[_Iterable[str]] = ..., confounded: _Optional[_Iterable[_Union[Shortcut, _Mapping]]] = ..., classes_without_context_search: _Optional[_Iterable[str]] = ..., phrases: _Optional[_Iterable[_Union[_phrases_pb2.Phrase, _Mapping]]] = ..., text: _Optional[_Union[_phrases_pb2.TextFindings, _Mapping]] = ..., naming: _Optional[_Union[Naming, _Mapping]] = ...) -> None: ...

class Naming(_message.Message):
    __slots__ = ("label_source", "model", "fingerprint", "images", "terms", "checks", "searched_classes")
    LABEL_SOURCE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    SEARCHED_CLASSES_FIELD_NUMBER: _ClassVar[int]
    label_source: str
    model: str
    fingerprint: str
    images: int
    terms: int
    checks: _containers.RepeatedScalarFieldContainer[str]
    searched_classes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, label_source: _Optional[str] = ..., model: _Optional[str] = ..., fingerprint: _Optional[str] = ..., images: _Optional[int] = ..., terms: _Optional[int] = ..., checks: _Optional[_Iterable[str]] = ..., searched_classes: _Optional[_Iterable[str]] = ...) -> None: ...

class Feature(_message.Message):
    __slots__ = ("unit", "duplicates", "complements", "threshold", "share_on", "correlation", "reliance", "most_on", "most_off", "weights", "name", "class_index", "evidence_share", "phrases", "description")
    UNIT_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    COMPLEMENTS_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    SHARE_ON_FIELD_NUMBER: _ClassVar[int]
    CORRELATION_FIELD_NUMBER: _ClassVar[int]
    RELIANCE_FIELD_NUMBER: _ClassVar[int]
    MOST_ON_FIELD_NUMBER: _ClassVar[int]
    MOST_OFF_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_SHARE_FIELD_NUMBER: _ClassVar[int]
    PHRASES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    unit: int
    duplicates: _containers.RepeatedScalarFieldContainer[int]
    complements: _containers.RepeatedScalarFieldContainer[int]
    threshold: float
    share_on: float
    correlation: PixelMap
    reliance: PixelMap
    most_on: _containers.RepeatedCompositeFieldContainer[Picture]
    most_off: _containers.RepeatedCompositeFieldContainer[Picture]
    weights: _containers.RepeatedScalarFieldContainer[float]
    name: str
    class_index: int
    evidence_share: float
    phrases: _containers.RepeatedScalarFieldContainer[str]
    description: str
    def __init__(self, unit: _Optional[int] = ..., duplicates: _Optional[_Iterable[int]] = ..., complements: _Optional[_Iterable[int]] = ..., threshold: _Optional[float] = ..., share_on: _Optional[float] = ..., correlation: _Optional[_Union[PixelMap, _Mapping]] = ..., reliance: _Optional[_Union[PixelMap, _Mapping]] = ..., most_on: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ..., most_off: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ..., weights: _Optional[_Iterable[float]] = ..., name: _Optional[str] = ..., class_index: _Optional[int] = ..., evidence_share: _Optional[float] = ..., phrases: _Optional[_Iterable[str]] = ..., description: _Optional[str] = ...) -> None: ...

class Premise(_message.Message):
    __slots__ = ("unit", "on", "threshold")
    UNIT_FIELD_NUMBER: _ClassVar[int]
    ON_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    unit: int
    on: bool
    threshold: float
    def __init__(self, unit: _Optional[int] = ..., on: _Optional[bool] = ..., threshold: _Optional[float] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("premises", "class_index", "at_least", "is_default", "images", "share", "fidelity", "holdout_fidelity", "accuracy", "off_data_fidelity", "sample_fidelity", "map_distance", "proved", "weak", "map", "samples", "examples")
    PREMISES_FIELD_NUMBER: _ClassVar[int]
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    IS_DEFAULT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    FIDELITY_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    OFF_DATA_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    MAP_DISTANCE_FIELD_NUMBER: _ClassVar[int]
    PROVED_FIELD_NUMBER: _ClassVar[int]
    WEAK_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    premises: _containers.RepeatedCompositeFieldContainer[Premise]
    class_index: int
    at_least: int
    is_default: bool
    images: int
    share: float
    fidelity: float
    holdout_fidelity: float
    accuracy: float
    off_data_fidelity: float
    sample_fidelity: float
    map_distance: float
    proved: bool
    weak: bool
    map: PixelMap
    samples: _containers.RepeatedCompositeFieldContainer[Picture]
    examples: _containers.RepeatedCompositeFieldContainer[Picture]
    def __init__(self, premises: _Optional[_Iterable[_Union[Premise, _Mapping]]] = ..., class_index: _Optional[int] = ..., at_least: _Optional[int] = ..., is_default: _Optional[bool] = ..., images: _Optional[int] = ..., share: _Optional[float] = ..., fidelity: _Optional[float] = ..., holdout_fidelity: _Optional[float] = ..., accuracy: _Optional[float] = ..., off_data_fidelity: _Optional[float] = ..., sample_fidelity: _Optional[float] = ..., map_distance: _Optional[float] = ..., proved: _Optional[bool] = ..., weak: _Optional[bool] = ..., map: _Optional[_Union[PixelMap, _Mapping]] = ..., samples: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ..., examples: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ...) -> None: ...

class ClassAudit(_message.Message):
    __slots__ = ("class_index", "label", "images", "rule_count", "fidelity", "holdout_fidelity", "coverage", "accuracy", "off_data_fidelity", "reliance", "holdout_images", "holdout_accuracy", "use", "searched_images")
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    RULE_COUNT_FIELD_NUMBER: _ClassVar[int]
    FIDELITY_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    OFF_DATA_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    RELIANCE_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_IMAGES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    USE_FIELD_NUMBER: _ClassVar[int]
    SEARCHED_IMAGES_FIELD_NUMBER: _ClassVar[int]
    class_index: int
    label: str
    images: int
    rule_count: int
    fidelity: float
    holdout_fidelity: float
    coverage: float
    accuracy: float
    off_data_fidelity: float
    reliance: PixelMap
    holdout_images: int
    holdout_accuracy: float
    use: FeatureUse
    searched_images: int
    def __init__(self, class_index: _Optional[int] = ..., label: _Optional[str] = ..., images: _Optional[int] = ..., rule_count: _Optional[int] = ..., fidelity: _Optional[float] = ..., holdout_fidelity: _Optional[float] = ..., coverage: _Optional[float] = ..., accuracy: _Optional[float] = ..., off_data_fidelity: _Optional[float] = ..., reliance: _Optional[_Union[PixelMap, _Mapping]] = ..., holdout_images: _Optional[int] = ..., holdout_accuracy: _Optional[float] = ..., use: _Optional[_Union[FeatureUse, _Mapping]] = ..., searched_images: _Optional[int] = ...) -> None: ...

class FeatureUse(_message.Message):
    __slots__ = ("images", "changed_without", "kept_alone")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    CHANGED_WITHOUT_FIELD_NUMBER: _ClassVar[int]
    KEPT_ALONE_FIELD_NUMBER: _ClassVar[int]
    images: int
    changed_without: float
    kept_alone: float
    def __init__(self, images: _Optional[int] = ..., changed_without: _Optional[float] = ..., kept_alone: _Optional[float] = ...) -> None: ...

class Errors(_message.Message):
    __slots__ = ("images", "wrong", "accuracy_bound", "recalls", "confusions", "mistakes", "groups", "on_all_rows", "duplicates", "wrong_duplicates", "fails_test_split")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    WRONG_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_BOUND_FIELD_NUMBER: _ClassVar[int]
    RECALLS_FIELD_NUMBER: _ClassVar[int]
    CONFUSIONS_FIELD_NUMBER: _ClassVar[int]
    MISTAKES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ON_ALL_ROWS_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    WRONG_DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    FAILS_TEST_SPLIT_FIELD_NUMBER: _ClassVar[int]
    images: int
    wrong: int
    accuracy_bound: float
    recalls: _containers.RepeatedCompositeFieldContainer[Recall]
    confusions: _containers.RepeatedCompositeFieldContainer[Confusion]
    mistakes: _containers.RepeatedCompositeFieldContainer[Mistake]
    groups: _containers.RepeatedCompositeFieldContainer[FailingGroup]
    on_all_rows: bool
    duplicates: int
    wrong_duplicates: int
    fails_test_split: bool
    def __init__(self, images: _Optional[int] = ..., wrong: _Optional[int] = ..., accuracy_bound: _Optional[float] = ..., recalls: _Optional[_Iterable[_Union[Recall, _Mapping]]] = ..., confusions: _Optional[_Iterable[_Union[Confusion, _Mapping]]] = ..., mistakes: _Optional[_Iterable[_Union[Mistake, _Mapping]]] = ..., groups: _Optional[_Iterable[_Union[FailingGroup, _Mapping]]] = ..., on_all_rows: _Optional[bool] = ..., duplicates: _Optional[int] = ..., wrong_duplicates: _Optional[int] = ..., fails_test_split: _Optional[bool] = ...) -> None: ...

class Recall(_message.Message):
    __slots__ = ("class_index", "images", "recall", "recall_bound")
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    RECALL_BOUND_FIELD_NUMBER: _ClassVar[int]
    class_index: int
    images: int
    recall: float
    recall_bound: float
    def __init__(self, class_index: _Optional[int] = ..., images: _Optional[int] = ..., recall: _Optional[float] = ..., recall_bound: _Optional[float] = ...) -> None: ...

class Confusion(_message.Message):
    __slots__ = ("labelled", "predicted", "images", "share")
    LABELLED_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    labelled: int
    predicted: int
    images: int
    share: float
    def __init__(self, labelled: _Optional[int] = ..., predicted: _Optional[int] = ..., images: _Optional[int] = ..., share: _Optional[float] = ...) -> None: ...

class Mistake(_message.Message):
    __slots__ = ("image", "labelled", "predicted", "confidence", "heat_map")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LABELLED_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    HEAT_MAP_FIELD_NUMBER: _ClassVar[int]
    image: Picture
    labelled: int
    predicted: int
    confidence: float
    heat_map: PixelMap
    def __init__(self, image: _Optional[_Union[Picture, _Mapping]] = ..., labelled: _Optional[int] = ..., predicted: _Optional[int] = ..., confidence: _Optional[float] = ..., heat_map: _Optional[_Union[PixelMap, _Mapping]] = ...) -> None: ...

class FailingGroup(_message.Message):
    __slots__ = ("premises", "images", "error_rate", "error_rate_bound", "error_rate_elsewhere", "examples", "description")
    PREMISES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    ERROR_RATE_BOUND_FIELD_NUMBER: _ClassVar[int]
    ERROR_RATE_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    premises: _containers.RepeatedCompositeFieldContainer[Premise]
    images: int
    error_rate: float
    error_rate_bound: float
    error_rate_elsewhere: float
    examples: _containers.RepeatedCompositeFieldContainer[Picture]
    description: str
    def __init__(self, premises: _Optional[_Iterable[_Union[Premise, _Mapping]]] = ..., images: _Optional[int] = ..., error_rate: _Optional[float] = ..., error_rate_bound: _Optional[float] = ..., error_rate_elsewhere: _Optional[float] = ..., examples: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ..., description: _Optional[str] = ...) -> None: ...

class Quality(_message.Message):
    __slots__ = ("fidelity", "holdout_fidelity", "off_data_fidelity", "accuracy", "coverage", "holdout_accuracy", "model_accuracy", "default_share", "mean_rule_share", "mean_premises", "map_distance", "sample_fidelity", "fitted_images", "holdout_images", "rule_count", "model_holdout_accuracy", "holdout_fidelity_bound", "off_data_fidelity_bound", "holdout_copies", "use")
    FIDELITY_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    OFF_DATA_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    MODEL_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SHARE_FIELD_NUMBER: _ClassVar[int]
    MEAN_RULE_SHARE_FIELD_NUMBER: _ClassVar[int]
    MEAN_PREMISES_FIELD_NUMBER: _ClassVar[int]
    MAP_DISTANCE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    FITTED_IMAGES_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_IMAGES_FIELD_NUMBER: _ClassVar[int]
    RULE_COUNT_FIELD_NUMBER: _ClassVar[int]
    MODEL_HOLDOUT_ACCURACY_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_FIDELITY_BOUND_FIELD_NUMBER: _ClassVar[int]
    OFF_DATA_FIDELITY_BOUND_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_COPIES_FIELD_NUMBER: _ClassVar[int]
    USE_FIELD_NUMBER: _ClassVar[int]
    fidelity: float
    holdout_fidelity: float
    off_data_fidelity: float
    accuracy: float
    coverage: float
    holdout_accuracy: float
    model_accuracy: float
    default_share: float
    mean_rule_share: float
    mean_premises: float
    map_distance: float
    sample_fidelity: float
    fitted_images: int
    holdout_images: int
    rule_count: int
    model_holdout_accuracy: float
    holdout_fidelity_bound: float
    off_data_fidelity_bound: float
    holdout_copies: int
    use: FeatureUse
    def __init__(self, fidelity: _Optional[float] = ..., holdout_fidelity: _Optional[float] = ..., off_data_fidelity: _Optional[float] = ..., accuracy: _Optional[float] = ..., coverage: _Optional[float] = ..., holdout_accuracy: _Optional[float] = ..., model_accuracy: _Optional[float] = ..., default_share: _Optional[float] = ..., mean_rule_share: _Optional[float] = ..., mean_premises: _Optional[float] = ..., map_distance: _Optional[float] = ..., sample_fidelity: _Optional[float] = ..., fitted_images: _Optional[int] = ..., holdout_images: _Optional[int] = ..., rule_count: _Optional[int] = ..., model_holdout_accuracy: _Optional[float] = ..., holdout_fidelity_bound: _Optional[float] = ..., off_data_fidelity_bound: _Optional[float] = ..., holdout_copies: _Optional[int] = ..., use: _Optional[_Union[FeatureUse, _Mapping]] = ...) -> None: ...

class Shortcut(_message.Message):
    __slots__ = ("class_index", "top", "left", "height", "width", "flip_share", "examples", "evidence_share", "kind", "moves", "data_share", "lost_share", "carried", "removed", "split", "context", "text")
    CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    FLIP_SHARE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_SHARE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    DATA_SHARE_FIELD_NUMBER: _ClassVar[int]
    LOST_SHARE_FIELD_NUMBER: _ClassVar[int]
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    class_index: int
    top: int
    left: int
    height: int
    width: int
    flip_share: float
    examples: _containers.RepeatedCompositeFieldContainer[Picture]
    evidence_share: float
    kind: str
    moves: bool
    data_share: float
    lost_share: float
    carried: _containers.RepeatedCompositeFieldContainer[EditedImage]
    removed: _containers.RepeatedCompositeFieldContainer[EditedImage]
    split: str
    context: ContextEvidence
    text: str
    def __init__(self, class_index: _Optional[int] = ..., top: _Optional[int] = ..., left: _Optional[int] = ..., height: _Optional[int] = ..., width: _Optional[int] = ..., flip_share: _Optional[float] = ..., examples: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ..., evidence_share: _Optional[float] = ..., kind: _Optional[str] = ..., moves: _Optional[bool] = ..., data_share: _Optional[float] = ..., lost_share: _Optional[float] = ..., carried: _Optional[_Iterable[_Union[EditedImage, _Mapping]]] = ..., removed: _Optional[_Iterable[_Union[EditedImage, _Mapping]]] = ..., split: _Optional[str] = ..., context: _Optional[_Union[ContextEvidence, _Mapping]] = ..., text: _Optional[str] = ...) -> None: ...

class ContextEvidence(_message.Message):
    __slots__ = ("source", "other_class_index", "usual", "counterexamples", "other_usual", "other_counterexamples")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OTHER_CLASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    USUAL_FIELD_NUMBER: _ClassVar[int]
    COUNTEREXAMPLES_FIELD_NUMBER: _ClassVar[int]
    OTHER_USUAL_FIELD_NUMBER: _ClassVar[int]
    OTHER_COUNTEREXAMPLES_FIELD_NUMBER: _ClassVar[int]
    source: str
    other_class_index: int
    usual: ContextGroup
    counterexamples: ContextGroup
    other_usual: ContextGroup
    other_counterexamples: ContextGroup
    def __init__(self, source: _Optional[str] = ..., other_class_index: _Optional[int] = ..., usual: _Optional[_Union[ContextGroup, _Mapping]] = ..., counterexamples: _Optional[_Union[ContextGroup, _Mapping]] = ..., other_usual: _Optional[_Union[ContextGroup, _Mapping]] = ..., other_counterexamples: _Optional[_Union[ContextGroup, _Mapping]] = ...) -> None: ...

class ContextGroup(_message.Message):
    __slots__ = ("images", "accuracy", "examples", "rows")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    images: int
    accuracy: float
    examples: _containers.RepeatedCompositeFieldContainer[Picture]
    rows: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, images: _Optional[int] = ..., accuracy: _Optional[float] = ..., examples: _Optional[_Iterable[_Union[Picture, _Mapping]]] = ..., rows: _Optional[_Iterable[int]] = ...) -> None: ...

class EditedImage(_message.Message):
    __slots__ = ("before", "after", "class_before", "class_after")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CLASS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    CLASS_AFTER_FIELD_NUMBER: _ClassVar[int]
    before: Picture
    after: Picture
    class_before: int
    class_after: int
    def __init__(self, before: _Optional[_Union[Picture, _Mapping]] = ..., after: _Optional[_Union[Picture, _Mapping]] = ..., class_before: _Optional[int] = ..., class_after: _Optional[int] = ...) -> None: ...

class PixelMap(_message.Message):
    __slots__ = ("height", "width", "channels", "values")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    channels: int
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., channels: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Picture(_message.Message):
    __slots__ = ("png", "row", "name", "passage")
    PNG_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PASSAGE_FIELD_NUMBER: _ClassVar[int]
    png: bytes
    row: int
    name: str
    passage: _phrases_pb2.Passage
    def __init__(self, png: _Optional[bytes] = ..., row: _Optional[int] = ..., name: _Optional[str] = ..., passage: _Optional[_Union[_phrases_pb2.Passage, _Mapping]] = ...) -> None: ...

class ExplainImageRequest(_message.Message):
    __slots__ = ("model", "dataset_id", "options", "image", "layout", "target_class", "target_label", "with_picture", "heat_map_method")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATASET_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TARGET_CLASS_FIELD_NUMBER: _ClassVar[int]
    TARGET_LABEL_FIELD_NUMBER: _ClassVar[int]
    WITH_PICTURE_FIELD_NUMBER: _ClassVar[int]
    HEAT_MAP_METHOD_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    dataset_id: str
    options: AuditOptions
    image: bytes
    layout: _dataset_pb2.ArrayLayout
    target_class: int
    target_label: str
    with_picture: bool
    heat_map_method: HeatMapMethod
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., dataset_id: _Optional[str] = ..., options: _Optional[_Union[AuditOptions, _Mapping]] = ..., image: _Optional[bytes] = ..., layout: _Optional[_Union[_dataset_pb2.ArrayLayout, _Mapping]] = ..., target_class: _Optional[int] = ..., target_label: _Optional[str] = ..., with_picture: _Optional[bool] = ..., heat_map_method: _Optional[_Union[HeatMapMethod, str]] = ...) -> None: ...

class ExplainImageResponse(_message.Message):
    __slots__ = ("model", "prediction", "rule", "rule_index", "rule_label", "agrees", "premises_held", "features", "method", "classes", "image_handling", "heat_map", "target_class", "picture", "notes", "heat_map_method")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    RULE_INDEX_FIELD_NUMBER: _ClassVar[int]
    RULE_LABEL_FIELD_NUMBER: _ClassVar[int]
    AGREES_FIELD_NUMBER: _ClassVar[int]
    PREMISES_HELD_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_HANDLING_FIELD_NUMBER: _ClassVar[int]
    HEAT_MAP_FIELD_NUMBER: _ClassVar[int]
    TARGET_CLASS_FIELD_NUMBER: _ClassVar[int]
    PICTURE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    HEAT_MAP_METHOD_FIELD_NUMBER: _ClassVar[int]
    model: _model_pb2.ModelSpec
    prediction: _model_pb2.Prediction
    rule: Rule
    rule_index: int
    rule_label: str
    agrees: bool
    premises_held: _containers.RepeatedScalarFieldContainer[bool]
    features: _containers.RepeatedCompositeFieldContainer[FeatureValue]
    method: RuleMethod
    classes: _containers.RepeatedScalarFieldContainer[str]
    image_handling: _dataset_pb2.ImageHandling
    heat_map: PixelMap
    target_class: int
    picture: Picture
    notes: _containers.RepeatedScalarFieldContainer[str]
    heat_map_method: HeatMapMethod
    def __init__(self, model: _Optional[_Union[_model_pb2.ModelSpec, _Mapping]] = ..., prediction: _Optional[_Union[_model_pb2.Prediction, _Mapping]] = ..., rule: _Optional[_Union[Rule, _Mapping]] = ..., rule_index: _Optional[int] = ..., rule_label: _Optional[str] = ..., agrees: _Optional[bool] = ..., premises_held: _Optional[_Iterable[bool]] = ..., features: _Optional[_Iterable[_Union[FeatureValue, _Mapping]]] = ..., method: _Optional[_Union[RuleMethod, str]] = ..., classes: _Optional[_Iterable[str]] = ..., image_handling: _Optional[_Union[_dataset_pb2.ImageHandling, _Mapping]] = ..., heat_map: _Optional[_Union[PixelMap, _Mapping]] = ..., target_class: _Optional[int] = ..., picture: _Optional[_Union[Picture, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ..., heat_map_method: _Optional[_Union[HeatMapMethod, str]] = ...) -> None: ...

class FeatureValue(_message.Message):
    __slots__ = ("unit", "value", "on", "map", "name")
    UNIT_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    ON_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    unit: int
    value: float
    on: bool
    map: PixelMap
    name: str
    def __init__(self, unit: _Optional[int] = ..., value: _Optional[float] = ..., on: _Optional[bool] = ..., map: _Optional[_Union[PixelMap, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

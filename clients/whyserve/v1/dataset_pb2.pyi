from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PixelType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PIXEL_TYPE_UNSPECIFIED: _ClassVar[PixelType]
    PIXEL_TYPE_UINT8: _ClassVar[PixelType]
    PIXEL_TYPE_FLOAT32: _ClassVar[PixelType]
PIXEL_TYPE_UNSPECIFIED: PixelType
PIXEL_TYPE_UINT8: PixelType
PIXEL_TYPE_FLOAT32: PixelType

class UploadDatasetRequest(_message.Message):
    __slots__ = ("header", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: DatasetHeader
    chunk: ImageChunk
    def __init__(self, header: _Optional[_Union[DatasetHeader, _Mapping]] = ..., chunk: _Optional[_Union[ImageChunk, _Mapping]] = ...) -> None: ...

class DatasetHeader(_message.Message):
    __slots__ = ("name", "image_count", "holdout_count", "class_names", "layout", "holds_texts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    HOLDS_TEXTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    image_count: int
    holdout_count: int
    class_names: _containers.RepeatedScalarFieldContainer[str]
    layout: ArrayLayout
    holds_texts: bool
    def __init__(self, name: _Optional[str] = ..., image_count: _Optional[int] = ..., holdout_count: _Optional[int] = ..., class_names: _Optional[_Iterable[str]] = ..., layout: _Optional[_Union[ArrayLayout, _Mapping]] = ..., holds_texts: _Optional[bool] = ...) -> None: ...

class ArrayLayout(_message.Message):
    __slots__ = ("shape", "type")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    type: PixelType
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., type: _Optional[_Union[PixelType, str]] = ...) -> None: ...

class ImageChunk(_message.Message):
    __slots__ = ("pixels", "files", "labels", "texts")
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    pixels: bytes
    files: _containers.RepeatedCompositeFieldContainer[ImageFile]
    labels: _containers.RepeatedScalarFieldContainer[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, pixels: _Optional[bytes] = ..., files: _Optional[_Iterable[_Union[ImageFile, _Mapping]]] = ..., labels: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[str]] = ...) -> None: ...

class ImageFile(_message.Message):
    __slots__ = ("name", "content")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    content: bytes
    def __init__(self, name: _Optional[str] = ..., content: _Optional[bytes] = ...) -> None: ...

class UploadDatasetResponse(_message.Message):
    __slots__ = ("dataset",)
    DATASET_FIELD_NUMBER: _ClassVar[int]
    dataset: Dataset
    def __init__(self, dataset: _Optional[_Union[Dataset, _Mapping]] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("id", "name", "image_count", "holdout_count", "labelled_count", "class_names", "layout", "size_bytes", "created_at", "holds_texts", "traffic")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    HOLDOUT_COUNT_FIELD_NUMBER: _ClassVar[int]
    LABELLED_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    HOLDS_TEXTS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    image_count: int
    holdout_count: int
    labelled_count: int
    class_names: _containers.RepeatedScalarFieldContainer[str]
    layout: ArrayLayout
    size_bytes: int
    created_at: float
    holds_texts: bool
    traffic: TrafficOrigin
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., image_count: _Optional[int] = ..., holdout_count: _Optional[int] = ..., labelled_count: _Optional[int] = ..., class_names: _Optional[_Iterable[str]] = ..., layout: _Optional[_Union[ArrayLayout, _Mapping]] = ..., size_bytes: _Optional[int] = ..., created_at: _Optional[float] = ..., holds_texts: _Optional[bool] = ..., traffic: _Optional[_Union[TrafficOrigin, _Mapping]] = ...) -> None: ...

class TrafficOrigin(_message.Message):
    __slots__ = ("model_name", "first_time", "last_time")
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    FIRST_TIME_FIELD_NUMBER: _ClassVar[int]
    LAST_TIME_FIELD_NUMBER: _ClassVar[int]
    model_name: str
    first_time: float
    last_time: float
    def __init__(self, model_name: _Optional[str] = ..., first_time: _Optional[float] = ..., last_time: _Optional[float] = ...) -> None: ...

class ListDatasetsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDatasetsResponse(_message.Message):
    __slots__ = ("datasets", "used_bytes", "quota_bytes")
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedCompositeFieldContainer[Dataset]
    used_bytes: int
    quota_bytes: int
    def __init__(self, datasets: _Optional[_Iterable[_Union[Dataset, _Mapping]]] = ..., used_bytes: _Optional[int] = ..., quota_bytes: _Optional[int] = ...) -> None: ...

class DeleteDatasetRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DeleteDatasetResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ImageSettings(_message.Message):
    __slots__ = ("pixels", "mean", "std", "channels", "resize", "antialias", "center_crop", "transparency", "exif_turn", "bit_depth")
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    ANTIALIAS_FIELD_NUMBER: _ClassVar[int]
    CENTER_CROP_FIELD_NUMBER: _ClassVar[int]
    TRANSPARENCY_FIELD_NUMBER: _ClassVar[int]
    EXIF_TURN_FIELD_NUMBER: _ClassVar[int]
    BIT_DEPTH_FIELD_NUMBER: _ClassVar[int]
    pixels: _containers.RepeatedScalarFieldContainer[float]
    mean: _containers.RepeatedScalarFieldContainer[float]
    std: _containers.RepeatedScalarFieldContainer[float]
    channels: str
    resize: str
    antialias: bool
    center_crop: float
    transparency: str
    exif_turn: bool
    bit_depth: int
    def __init__(self, pixels: _Optional[_Iterable[float]] = ..., mean: _Optional[_Iterable[float]] = ..., std: _Optional[_Iterable[float]] = ..., channels: _Optional[str] = ..., resize: _Optional[str] = ..., antialias: _Optional[bool] = ..., center_crop: _Optional[float] = ..., transparency: _Optional[str] = ..., exif_turn: _Optional[bool] = ..., bit_depth: _Optional[int] = ...) -> None: ...

class ImageHandling(_message.Message):
    __slots__ = ("files", "resized", "shrunk", "cropped", "transparent", "exif_oriented", "deep", "settings", "blank")
    FILES_FIELD_NUMBER: _ClassVar[int]
    RESIZED_FIELD_NUMBER: _ClassVar[int]
    SHRUNK_FIELD_NUMBER: _ClassVar[int]
    CROPPED_FIELD_NUMBER: _ClassVar[int]
    TRANSPARENT_FIELD_NUMBER: _ClassVar[int]
    EXIF_ORIENTED_FIELD_NUMBER: _ClassVar[int]
    DEEP_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    BLANK_FIELD_NUMBER: _ClassVar[int]
    files: int
    resized: int
    shrunk: int
    cropped: int
    transparent: int
    exif_oriented: int
    deep: int
    settings: ImageSettings
    blank: int
    def __init__(self, files: _Optional[int] = ..., resized: _Optional[int] = ..., shrunk: _Optional[int] = ..., cropped: _Optional[int] = ..., transparent: _Optional[int] = ..., exif_oriented: _Optional[int] = ..., deep: _Optional[int] = ..., settings: _Optional[_Union[ImageSettings, _Mapping]] = ..., blank: _Optional[int] = ...) -> None: ...

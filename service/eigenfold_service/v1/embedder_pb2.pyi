from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[Dtype]
    DTYPE_FLOAT32: _ClassVar[Dtype]
    DTYPE_FLOAT64: _ClassVar[Dtype]
DTYPE_UNSPECIFIED: Dtype
DTYPE_FLOAT32: Dtype
DTYPE_FLOAT64: Dtype

class ProjectRequest(_message.Message):
    __slots__ = ("point", "version", "t")
    POINT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    T_FIELD_NUMBER: _ClassVar[int]
    point: _containers.RepeatedScalarFieldContainer[float]
    version: str
    t: float
    def __init__(self, point: _Optional[_Iterable[float]] = ..., version: _Optional[str] = ..., t: _Optional[float] = ...) -> None: ...

class ProjectResponse(_message.Message):
    __slots__ = ("coordinates", "novelty", "is_novel", "version", "cluster")
    COORDINATES_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    IS_NOVEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    coordinates: _containers.RepeatedScalarFieldContainer[float]
    novelty: float
    is_novel: bool
    version: str
    cluster: int
    def __init__(self, coordinates: _Optional[_Iterable[float]] = ..., novelty: _Optional[float] = ..., is_novel: _Optional[bool] = ..., version: _Optional[str] = ..., cluster: _Optional[int] = ...) -> None: ...

class ProjectBatchRequest(_message.Message):
    __slots__ = ("rows", "version", "t", "sparse_rows")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    T_FIELD_NUMBER: _ClassVar[int]
    SPARSE_ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    version: str
    t: float
    sparse_rows: SparseRows
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., version: _Optional[str] = ..., t: _Optional[float] = ..., sparse_rows: _Optional[_Union[SparseRows, _Mapping]] = ...) -> None: ...

class ProjectBatchResponse(_message.Message):
    __slots__ = ("projection",)
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    projection: Projection
    def __init__(self, projection: _Optional[_Union[Projection, _Mapping]] = ...) -> None: ...

class ProjectStreamRequest(_message.Message):
    __slots__ = ("rows", "version", "id", "t")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    T_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    version: str
    id: str
    t: float
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., version: _Optional[str] = ..., id: _Optional[str] = ..., t: _Optional[float] = ...) -> None: ...

class ProjectStreamResponse(_message.Message):
    __slots__ = ("id", "projection", "refusal")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    id: str
    projection: Projection
    refusal: Refusal
    def __init__(self, id: _Optional[str] = ..., projection: _Optional[_Union[Projection, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ...) -> None: ...

class ReconstructRequest(_message.Message):
    __slots__ = ("coordinates", "version")
    COORDINATES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    coordinates: Rows
    version: str
    def __init__(self, coordinates: _Optional[_Union[Rows, _Mapping]] = ..., version: _Optional[str] = ...) -> None: ...

class ReconstructResponse(_message.Message):
    __slots__ = ("rows", "version")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    version: str
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., version: _Optional[str] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    def __init__(self, version: _Optional[str] = ...) -> None: ...

class GetModelResponse(_message.Message):
    __slots__ = ("version", "created", "method", "metric", "n_features", "n_components", "eigenvalues", "fitted_rows", "projection_error", "current_version", "servable_versions", "max_rows", "max_message_bytes", "feature_names", "n_clusters", "max_sparse_rows")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    N_FEATURES_FIELD_NUMBER: _ClassVar[int]
    N_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    EIGENVALUES_FIELD_NUMBER: _ClassVar[int]
    FITTED_ROWS_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_ERROR_FIELD_NUMBER: _ClassVar[int]
    CURRENT_VERSION_FIELD_NUMBER: _ClassVar[int]
    SERVABLE_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NAMES_FIELD_NUMBER: _ClassVar[int]
    N_CLUSTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_SPARSE_ROWS_FIELD_NUMBER: _ClassVar[int]
    version: str
    created: str
    method: str
    metric: str
    n_features: int
    n_components: int
    eigenvalues: _containers.RepeatedScalarFieldContainer[float]
    fitted_rows: int
    projection_error: float
    current_version: str
    servable_versions: _containers.RepeatedScalarFieldContainer[str]
    max_rows: int
    max_message_bytes: int
    feature_names: _containers.RepeatedScalarFieldContainer[str]
    n_clusters: int
    max_sparse_rows: int
    def __init__(self, version: _Optional[str] = ..., created: _Optional[str] = ..., method: _Optional[str] = ..., metric: _Optional[str] = ..., n_features: _Optional[int] = ..., n_components: _Optional[int] = ..., eigenvalues: _Optional[_Iterable[float]] = ..., fitted_rows: _Optional[int] = ..., projection_error: _Optional[float] = ..., current_version: _Optional[str] = ..., servable_versions: _Optional[_Iterable[str]] = ..., max_rows: _Optional[int] = ..., max_message_bytes: _Optional[int] = ..., feature_names: _Optional[_Iterable[str]] = ..., n_clusters: _Optional[int] = ..., max_sparse_rows: _Optional[int] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("values", "width", "dtype", "names")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    width: int
    dtype: Dtype
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, values: _Optional[bytes] = ..., width: _Optional[int] = ..., dtype: _Optional[_Union[Dtype, str]] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class SparseRows(_message.Message):
    __slots__ = ("values", "width", "dtype", "names", "columns", "counts")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    width: int
    dtype: Dtype
    names: _containers.RepeatedScalarFieldContainer[str]
    columns: bytes
    counts: bytes
    def __init__(self, values: _Optional[bytes] = ..., width: _Optional[int] = ..., dtype: _Optional[_Union[Dtype, str]] = ..., names: _Optional[_Iterable[str]] = ..., columns: _Optional[bytes] = ..., counts: _Optional[bytes] = ...) -> None: ...

class Projection(_message.Message):
    __slots__ = ("coordinates", "n_components", "novelty", "status", "version", "clusters", "coverage")
    COORDINATES_FIELD_NUMBER: _ClassVar[int]
    N_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    NOVELTY_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CLUSTERS_FIELD_NUMBER: _ClassVar[int]
    COVERAGE_FIELD_NUMBER: _ClassVar[int]
    coordinates: bytes
    n_components: int
    novelty: bytes
    status: bytes
    version: str
    clusters: bytes
    coverage: float
    def __init__(self, coordinates: _Optional[bytes] = ..., n_components: _Optional[int] = ..., novelty: _Optional[bytes] = ..., status: _Optional[bytes] = ..., version: _Optional[str] = ..., clusters: _Optional[bytes] = ..., coverage: _Optional[float] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

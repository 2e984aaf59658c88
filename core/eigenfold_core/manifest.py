"""The JSON manifest of a version: what was fitted, how well, and what its arrays must hold."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from eigenfold_core.settings import ModelSettings

FORMAT = 1


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class ArrayRecord(Record):
    """An uncompressed Zarr array, chunked along its first axis only."""

    shape: tuple[int, ...]
    dtype: Literal["float32", "float64", "int32", "int64", "uint8", "uint32", "uint64"]
    chunk_rows: int
    checksums: list[str]  # XXH3-64 of each chunk


class InputRecord(Record):
    source: str | None  # None for an array in memory
    rows: int
    features: int
    fingerprint: str  # of the rows' values and order


class LinearRecord(Record):
    kind: Literal["linear"] = "linear"
    novelty_threshold: float


class GramRecord(Record):
    kind: Literal["gram"] = "gram"
    novelty_threshold: float
    bandwidth: float  # in prepared units; 0 means classical scaling


class CodeRecord(Record):
    """Of the landmarks' codes, in prepared units."""

    unit: float = 0.0  # of their grid; 0 means that there are none
    margin: float = 0.0  # the most that a code adds to a distance
    coded_from: float = 0.0  # the distance to the k-th landmark below which they are too rough


NeighborKind = Literal["nystrom", "barycentric", "geodesic", "median"]


class NeighborRecord(Record):
    kind: NeighborKind
    novelty_threshold: float
    n_neighbors: int
    bandwidth: float  # in prepared units; 0 means adaptive
    mutual: bool
    t: float
    beam: int  # width of the landmark search; 0 means exact
    doubtful: float  # novelty, before calibration, above which the search takes a second look
    codes: CodeRecord = CodeRecord()


ProjectorRecord = Annotated[LinearRecord | GramRecord | NeighborRecord, Field(discriminator="kind")]


class Piece(Record):
    """A connected component of the graph."""

    size: int  # distinct rows
    first_row: int


class Link(Record):
    """An edge added across the gap between two pieces."""

    rows: tuple[int, int]
    distance: float
    weight: float


class Drift(Record):
    """Distance between two versions' coordinates on shared anchor points, over their spread."""

    aligned_to: str
    before: float  # had the new version not been aligned
    after: float
    since_first: float  # from the version that fixed the frame
    since_backfill: float  # from the last version that advised a back-fill, or from the first
    backfill: bool  # whether coordinates stored downstream should be computed again


class Quality(Record):
    """How faithful the embedding is, on a sample of rows. Components count from 1."""

    sample: int  # rows
    trustworthiness: float  # 1 if rows that are near in the embedding are near in the input
    continuity: float  # 1 if rows that are near in the input are near in the embedding
    pca_trustworthiness: float  # of as many principal components
    pca_continuity: float
    dimension: float  # intrinsic, at the sample's spacing
    shuffled_dimension: float  # the same once each feature is shuffled, which leaves no structure
    harmonics: list[int]  # components that are functions of earlier ones
    localised: list[int]  # components that sit on a few rows


class Report(Record):
    """What the fit measured. A field is None where the method has no such stage."""

    rows: int
    distinct_rows: int | None = None
    n_neighbors: int | None = None  # more than was asked for, where a global bandwidth needed it
    bandwidth: float | None = None  # None where it is adaptive
    recall: float | None = None
    n_pieces: int | None = None
    pieces: list[Piece] = []  # the largest that got coordinates of their own
    links: list[Link] = []
    n_islands: int | None = None
    islands: list[Piece] = []  # the largest that were placed by projection
    solver: str
    passes: int = 0
    top: float | None = None  # an estimate from above of the largest 1 - eigenvalue, which a re-fit reuses
    residuals: list[float]  # |A x - (1 - eigenvalue) x| for each component
    errors: list[float]  # estimated relative error of each component
    landmarks: int | None = None
    projection_error: float = 0  # relative RMS, on fitted rows; on other than landmarks where there are such
    gaps: list[float] = []  # relative, from each component's eigenvalue to the next
    residual_variance: list[float] = []  # of the geodesic distances, with 1, 2, ... components
    cluster_sizes: list[int] = []
    quality: Quality | None = None
    drift: Drift | None = None
    held_back: list[str] = []  # why the version was not promoted
    seconds: dict[str, float] = {}  # by stage


class Manifest(Record):
    format: int = FORMAT
    version: str
    created: datetime
    settings: ModelSettings
    input: InputRecord
    eigenvalues: list[float]  # of all raw vectors, spare ones included
    projector: ProjectorRecord
    arrays: dict[str, ArrayRecord]
    report: Report

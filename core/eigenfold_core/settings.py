"""Every setting of a fit, defined once for Python keywords, command-line flags and TOML files."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from eigenfold_core.errors import InputError

MAX_COMPONENTS = 256
MAX_NEIGHBORS = 512

Method = Literal[
    "diffusion", "laplacian", "isomap", "lle", "ltsa", "pca", "mds", "kernel-pca", "tsne", "umap"
]
Metric = Literal[
    "euclidean", "cosine", "correlation", "periodic", "manhattan", "jaccard", "hamming", "precomputed"
]
SPECTRAL, LOCALLY_LINEAR, PICTURES = ("diffusion", "laplacian"), ("lle", "ltsa"), ("tsne", "umap")
EUCLIDEAN_METRICS = ("euclidean", "cosine", "correlation", "periodic")  # once their rows are encoded
Positive = Annotated[float, Field(gt=0)]


def _choices(kind: Any) -> str:
    *names, last = get_args(kind)
    return f"{', '.join(names)} or {last}"


def _split_at_commas(names: Any) -> Any:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate `values`, naming the first wrong one in a single line."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = error.errors()
            if not problems[0]["loc"]:
                raise InputError(problems[0]["msg"].removeprefix("Value error, ")) from None
            name = problems[0]["loc"][0]
            if problems[0]["type"] == "extra_forbidden":
                raise InputError(f"{name} is not a setting; use {', '.join(cls.model_fields)}") from None
            wanted = [p["msg"].removeprefix("Input should be ") for p in problems if p["loc"][0] == name]
            raise InputError(f"{name} cannot be {problems[0]['input']!r}: {', or '.join(wanted)}") from None


class InputSettings(Section):
    """Which columns of a table are not features."""

    id_column: str | None = Field(None, description="The column of a table that names its rows.")
    skip_columns: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)] | None = Field(
        None, description="Columns of a table that are not features, with commas between."
    )


class SpaceSettings(InputSettings):
    """What decides the distance between two rows."""

    metric: Metric = Field("euclidean", description=f"{_choices(Metric)}.")
    standardize: bool = Field(False, description="Give each feature mean 0 and variance 1 first.")
    pca: int | None = Field(
        None, ge=1, le=MAX_COMPONENTS, description="Reduce the rows to this many principal components first."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seed of every random choice.")

    @model_validator(mode="after")
    def _suits_metric(self) -> Self:
        if self.pca and self.metric not in EUCLIDEAN_METRICS:
            raise ValueError(f"pca has no {self.metric} form; use metric euclidean or cosine")
        if self.standardize and self.metric in ("periodic", "jaccard", "hamming", "precomputed"):
            raise ValueError(f"standardize would change the meaning of {self.metric}; leave it out")
        return self


class ModelSettings(SpaceSettings):
    """What decides the result. Stored with each version."""

    method: Method = Field("diffusion", description=f"{_choices(Method)}.")
    n_components: int = Field(
        16, ge=1, le=MAX_COMPONENTS, description="Coordinates per row; 2 for lle, ltsa, tsne and umap."
    )
    n_neighbors: int = Field(
        15, ge=2, le=MAX_NEIGHBORS, description="Neighbours per row, itself excluded; or auto."
    )
    edges: Literal["union", "mutual"] = Field(
        "union", description="union, or mutual to prune the edges that only one end asks for."
    )
    bandwidth: Literal["adaptive", "global"] | Positive = Field(
        "adaptive", description="Kernel width: adaptive (per row), global (chosen from the data) or a number."
    )
    alpha: float = Field(
        1.0, ge=0, le=1, description="Density normalisation. 1 removes density only with bandwidth global."
    )
    t: float = Field(1.0, ge=0, description="Diffusion time.")
    landmarks: Literal["auto", "all"] | PositiveInt = Field(
        "auto", description="Rows kept for projection: auto (all, up to a 512 MB model), all or a number."
    )
    knn: Literal["auto", "cells", "nndescent"] = Field(
        "auto", description="Graph builder: cells or nndescent. auto is cells, or nndescent for manhattan."
    )
    recall: float = Field(0.98, ge=0.5, le=1, description="Share of true neighbours the graph must hold.")
    solver: Literal["randomized", "lanczos"] = Field("randomized", description="randomized or lanczos.")
    tolerance: float = Field(0.007, ge=1e-6, le=0.1, description="Relative error allowed in an eigenvector.")
    max_passes: PositiveInt = Field(5000, description="Passes over the graph before the solver gives up.")
    perplexity: float = Field(
        30, ge=1, le=MAX_NEIGHBORS // 3, description="Of tsne; it takes 3 times as many neighbours."
    )
    min_dist: float = Field(0.1, ge=0, le=1, description="Of umap: how closely it may pack rows.")
    clusters: int | None = Field(None, ge=1, le=MAX_COMPONENTS, description="Spectral clusters to find.")
    weights: str | None = Field(
        None, description="A weight for each row: a column of the input, or a .npy or Zarr array."
    )

    @model_validator(mode="before")
    @classmethod
    def _default_components(cls, values: dict[str, Any]) -> dict[str, Any]:
        return (
            {"n_components": 2, **values} if values.get("method") in (*LOCALLY_LINEAR, *PICTURES) else values
        )

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        for setting, is_set, methods in (
            ("clusters", self.clusters, SPECTRAL),
            ("weights", self.weights, SPECTRAL),
            ("edges mutual", self.edges == "mutual", (*SPECTRAL, "isomap")),
            ("metric precomputed", self.metric == "precomputed", ("mds", "kernel-pca")),
        ):
            if is_set and self.method not in methods:
                raise ValueError(f"{self.method} cannot use {setting}; use method {' or '.join(methods)}")
        if self.clusters and self.clusters > self.n_components + 1:
            raise ValueError(f"{self.clusters} clusters need n_components of at least {self.clusters - 1}")
        if self.method in ("pca", *LOCALLY_LINEAR) and self.metric not in EUCLIDEAN_METRICS:
            raise ValueError(f"{self.method} has no {self.metric} form; use metric euclidean or cosine")
        if self.method == "pca" and self.pca:
            raise ValueError("method pca needs no pca in front; set n_components instead")
        if self.metric == "manhattan" and self.knn == "cells":
            raise ValueError("the cells builder has no manhattan form; use knn nndescent")
        return self


class RunSettings(Section):
    """Where the work runs and what it may use."""

    memory: ByteSize | None = Field(
        None, description="Memory for all local processes, such as 2GB. By default, half of the machine's."
    )
    workers: PositiveInt | None = Field(None, description="Local threads. By default, one per core.")
    scheduler: str | None = Field(None, description="Address of a Dask scheduler to run on.")
    scratch: str | None = Field(None, description="Folder or URL for unfinished work. By default, the store.")
    allow_missing_chunks: bool = Field(False, description="Read absent Zarr chunks as their fill value.")


class GateSettings(Section):
    """When a new version may replace the current one."""

    max_drift: Positive = Field(
        0.2, description="Most that served coordinates may move, relative to their spread."
    )
    promote: bool = Field(False, description="Serve the new version even if it would be held back.")
    new_frame: bool = Field(
        False, description="Do not align to the current version. Held back unless promoted."
    )


class Settings(GateSettings, RunSettings, ModelSettings):
    """All that `fit` accepts."""

    @property
    def model(self) -> ModelSettings:
        return ModelSettings(**self.model_dump(include=set(ModelSettings.model_fields)))


class ProjectSettings(RunSettings, InputSettings):
    """All that `eigenfold project` accepts."""

    t: float | None = Field(None, ge=0, description="Diffusion time. By default, the fit's.")


class DiagnoseSettings(RunSettings, SpaceSettings):
    """All that `diagnose` accepts."""

    n_neighbors: int = Field(15, ge=2, le=128, description="The neighbour count to look for faults at.")

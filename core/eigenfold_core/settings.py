"""Every setting of a fit, defined once for Python keywords, command-line flags and TOML files."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from eigenfold_core.errors import InputError

MAX_COMPONENTS = 256
MAX_NEIGHBORS = 512

Metric = Literal["euclidean", "cosine", "manhattan"]
Positive = Annotated[float, Field(gt=0)]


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


class ModelSettings(Section):
    """What decides the result. Stored with each version."""

    method: Literal["diffusion", "laplacian", "pca"] = Field(
        "diffusion", description="diffusion, laplacian or pca."
    )
    n_components: int = Field(16, ge=1, le=MAX_COMPONENTS, description="Coordinates per row.")
    n_neighbors: int = Field(15, ge=2, le=MAX_NEIGHBORS, description="Neighbours per row, itself excluded.")
    metric: Metric = Field("euclidean", description="euclidean, cosine or manhattan.")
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
    tolerance: float = Field(0.008, ge=1e-6, le=0.1, description="Relative error allowed in an eigenvector.")
    max_passes: PositiveInt = Field(5000, description="Passes over the graph before the solver gives up.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seed of every random choice.")

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.metric == "manhattan" and self.method == "pca":
            raise ValueError("pca has no manhattan form; use metric euclidean or cosine")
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

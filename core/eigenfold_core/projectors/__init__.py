"""Projectors: the part of a version that places new rows."""

from collections.abc import Mapping

import numpy as np

from eigenfold_core.manifest import ProjectorRecord
from eigenfold_core.projectors.base import Projector
from eigenfold_core.projectors.gram import GramProjector
from eigenfold_core.projectors.linear import LinearProjector
from eigenfold_core.projectors.neighbors import BarycentricProjector, GeodesicProjector, MedianProjector
from eigenfold_core.projectors.nystrom import NystromProjector
from eigenfold_core.settings import Metric
from eigenfold_core.store import Version

__all__ = ["PROJECTOR", "Projector", "load_projector", "raw_projector"]

PROJECTOR = "projector/"  # the group, within a version, that serving reads; each array is one chunk
_KINDS: dict[str, type[Projector]] = {
    "linear": LinearProjector,
    "gram": GramProjector,
    "nystrom": NystromProjector,
    "barycentric": BarycentricProjector,
    "geodesic": GeodesicProjector,
    "median": MedianProjector,
}


def raw_projector(record: ProjectorRecord, arrays: Mapping[str, np.ndarray], metric: Metric) -> Projector:
    """One that is not aligned yet, so only `prepare` and `extend` work."""
    return _KINDS[record.kind](record, {**arrays, "offset": np.empty(0)}, metric)


def load_projector(version: Version) -> Projector:
    """Verify the version's projector and open it. From a folder it is mapped, not copied."""
    manifest = version.manifest
    arrays = {
        name.removeprefix(PROJECTOR): version.array(name).read()
        for name in manifest.arrays
        if name.startswith(PROJECTOR)
    }
    return _KINDS[manifest.projector.kind](manifest.projector, arrays, manifest.settings.metric, version.name)

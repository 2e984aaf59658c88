"""Projectors: the part of a version that places new rows."""

from collections.abc import Mapping

import numpy as np

from eigenfold_core.manifest import LinearRecord, NystromRecord
from eigenfold_core.projectors.base import Projector
from eigenfold_core.projectors.linear import LinearProjector
from eigenfold_core.projectors.nystrom import NystromProjector
from eigenfold_core.settings import Metric
from eigenfold_core.store import Version

__all__ = ["PROJECTOR", "Projector", "build_projector", "load_projector"]

PROJECTOR = "projector/"  # the group, within a version, that serving reads; each array is one chunk


def build_projector(
    record: LinearRecord | NystromRecord, arrays: Mapping[str, np.ndarray], metric: Metric, version: str = ""
) -> Projector:
    if isinstance(record, LinearRecord):
        return LinearProjector(record, arrays, metric, version)
    return NystromProjector(record, arrays, metric, version)


def load_projector(version: Version) -> Projector:
    """Verify the version's projector and open it. From a folder it is mapped, not copied."""
    manifest = version.manifest
    arrays = {
        name.removeprefix(PROJECTOR): version.array(name).read()
        for name in manifest.arrays
        if name.startswith(PROJECTOR)
    }
    return build_projector(manifest.projector, arrays, manifest.settings.metric, version.name)

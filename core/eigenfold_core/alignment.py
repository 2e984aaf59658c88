"""Keeping coordinates still from fit to fit, by orthogonal Procrustes on anchor points.

Anchors are the rows of lowest hash, so successive inputs share them without any row ids. Each keeps
the coordinates that it first had. Aligning to those, and not to last night's, stops drift piling up.
"""

from dataclasses import dataclass

import numpy as np

from eigenfold_core.manifest import Drift
from eigenfold_core.store import Version

FRAME = "frame/"  # the group within a version
ANCHORS = 4096
BACKFILL_FROM = 0.05  # drift at which coordinates stored downstream are out of date


@dataclass(frozen=True)
class Alignment:
    rotation: np.ndarray  # (raw, components), with orthonormal columns
    offset: np.ndarray
    frame: dict[str, np.ndarray]  # to be stored
    drift: Drift | None

    @classmethod
    def first(cls, hashes: np.ndarray, raw: int, n_components: int) -> "Alignment":
        """A version that is aligned to nothing is its own frame."""
        return cls(np.eye(raw, n_components), np.zeros(n_components), {"hashes": hashes}, None)

    @classmethod
    def to(cls, current: Version, hashes: np.ndarray, raw: np.ndarray, served: np.ndarray) -> "Alignment":
        """`raw` and `served` are the anchors through the new fit and through the current version."""
        first, backfilled = (_remembered(current, name, hashes, served) for name in ("first", "backfilled"))
        rotation, offset = procrustes(raw, first)
        aligned = raw @ rotation + offset
        since_backfill = relative_error(aligned, backfilled)
        drift = Drift(
            aligned_to=current.name,
            before=relative_error(raw[:, : served.shape[1]], served),
            after=relative_error(aligned, served),
            since_first=relative_error(aligned, first),
            since_backfill=since_backfill,
            backfill=since_backfill > BACKFILL_FROM,
        )
        frame = {"hashes": hashes, "first": first, "backfilled": aligned if drift.backfill else backfilled}
        return cls(rotation, offset, frame, drift)


def procrustes(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R with orthonormal columns, and b, that bring source @ R + b nearest to the target."""
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    left, _, right = np.linalg.svd((source - source_mean).T @ (target - target_mean), full_matrices=False)
    rotation = left @ right
    return rotation, target_mean - source_mean @ rotation


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """RMS distance over the RMS spread of `wanted`."""
    spread = float(np.linalg.norm(wanted - wanted.mean(axis=0)))
    return float(np.linalg.norm(found - wanted)) / max(spread, 1e-100)


def shared_anchors(version: Version, hashes: np.ndarray) -> float:
    """About what share of the rows, of the larger input, the two inputs have in common."""
    stored = version.array(FRAME + "hashes").read()
    below = min(stored[-1], hashes[-1])
    return len(np.intersect1d(stored, hashes)) / max(np.sum(stored <= below), np.sum(hashes <= below))


def _remembered(version: Version, name: str, hashes: np.ndarray, served: np.ndarray) -> np.ndarray:
    """The anchors' stored coordinates; for a new anchor, those it is served today."""
    coordinates = served.astype(np.float64)
    if FRAME + name in version.manifest.arrays:
        _, theirs, ours = np.intersect1d(version.array(FRAME + "hashes").read(), hashes, return_indices=True)
        coordinates[ours] = version.array(FRAME + name).read()[theirs]
    return coordinates

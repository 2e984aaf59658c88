"""Keeping coordinates still from fit to fit, by orthogonal Procrustes on anchor points.

Anchors are the rows of lowest hash, so successive inputs share them without any row ids. Each keeps
the coordinates that it first had. Aligning to those, and not to last night's, stops drift piling up.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from eigenfold_core.errors import DamagedError
from eigenfold_core.manifest import Drift
from eigenfold_core.store import Version

FRAME = "frame/"  # the group within a version
ANCHORS = 4096
BACKFILL_FROM = 0.05  # drift at which coordinates stored downstream are out of date
_ROUNDS = 30  # each about halves the error in R
_FRAME_LOST_FROM = 0.2  # a frame that fits worse than this no longer decides the rotation reliably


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
        frame = {
            "hashes": hashes,
            "first": aligned if drift.since_first > _FRAME_LOST_FROM else first,
            "backfilled": aligned if drift.backfill else backfilled,
        }
        return cls(rotation, offset, frame, drift)


def procrustes(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R with orthonormal columns, and b, that bring source @ R + b nearest to the target.

    The textbook single SVD is right only for a square R: here it would mix in spare columns as far as
    they correlate on the anchors by chance. So the target is padded to a square problem with what R
    leaves out of the source, again and again. No round raises the error.
    """
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    centred, wanted = source - source_mean, target.shape[1]
    gram, cross = centred.T @ centred, centred.T @ (target - target_mean)

    def improved(start: np.ndarray) -> np.ndarray:
        left_out = np.linalg.svd(start)[0][:, wanted:]
        for _ in range(_ROUNDS):
            left, _, right = np.linalg.svd(np.hstack([cross, gram @ left_out]))
            rotation, left_out = np.hsplit(left @ right, [wanted])
        return rotation

    # There are local minima where the columns' spreads differ widely, and either start may end in one.
    candidates = map(improved, (cross, np.linalg.lstsq(gram, cross)[0]))
    rotation = min(candidates, key=lambda r: np.sum(r * (gram @ r - 2 * cross)))
    return rotation, target_mean - source_mean @ rotation


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """RMS distance over the RMS spread of `wanted`. It stops at 100, as that spread can be nil."""
    distance = float(np.linalg.norm(found - wanted))
    return distance and distance / max(float(np.linalg.norm(wanted - wanted.mean(axis=0))), distance / 100)


def shared_anchors(version: Version, hashes: np.ndarray) -> float:
    """About what share of the rows, of the larger input, the two inputs have in common."""
    stored = version.array(FRAME + "hashes").read()
    below = min(stored[-1], hashes[-1])
    return len(np.intersect1d(stored, hashes)) / max(np.sum(stored <= below), np.sum(hashes <= below))


def _remembered(version: Version, name: str, hashes: np.ndarray, served: np.ndarray) -> np.ndarray:
    """The anchors' stored coordinates; for a new anchor, those it is served today."""
    coordinates = served.astype(np.float64)
    with suppress(DamagedError):  # the frame then starts again from what is served
        if FRAME + name in version.manifest.arrays:
            stored = version.array(FRAME + "hashes").read()
            _, theirs, ours = np.intersect1d(stored, hashes, return_indices=True)
            coordinates[ours] = version.array(FRAME + name).read()[theirs]
    return coordinates

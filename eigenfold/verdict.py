"""What a fit's report means, in plain words."""

from dataclasses import dataclass
from typing import Literal

from eigenfold_core.manifest import Manifest
from eigenfold_core.quality import is_noise
from eigenfold_core.settings import PICTURES
from eigenfold_workers.diagnosis.findings import dimension_in_words

_FAITHFUL = 0.9
_PROJECTION_ERROR = 0.1
_SMALL_GAP = 0.02
_RESIDUAL_VARIANCE = 0.1


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "caution", "bad"]
    headline: str
    cautions: list[str]  # what lowers the level
    notes: list[str]


def verdict_of(manifest: Manifest) -> Verdict:
    cautions, notes, quality = _cautions(manifest), _notes(manifest), manifest.report.quality
    if quality is None:
        return Verdict(
            "caution",
            "This embedding was not judged: that takes 40 distinct rows of features.",
            cautions,
            notes,
        )
    dimension = dimension_in_words(quality.dimension, quality.shuffled_dimension)
    if is_noise(quality.dimension, quality.shuffled_dimension):
        return Verdict("bad", "Do not trust this embedding.", [dimension, *cautions], notes)
    if cautions:
        return Verdict("caution", "Use this embedding with care.", cautions, [dimension, *notes])
    return Verdict(
        "good", "This embedding is faithful: rows that are near stay near.", [], [dimension, *notes]
    )


def _cautions(manifest: Manifest) -> list[str]:
    report, quality, found = manifest.report, manifest.report.quality, []
    if quality and quality.trustworthiness < _FAITHFUL:
        found.append(
            f"Rows that are far apart are drawn together (trustworthiness {quality.trustworthiness:.2f}); "
            "keep more components."
        )
    if quality and quality.continuity < _FAITHFUL:
        found.append(
            f"Rows that are near are torn apart (continuity {quality.continuity:.2f}); try more neighbours."
        )
    if quality and quality.localised:
        found.append(
            f"{_components(quality.localised)} on a few outlying rows; remove those, or ignore them."
        )
    if (report.n_pieces or 1) > 1:
        found.append(f"The graph has {report.n_pieces:,} pieces, so the distances between them mean nothing.")
    if report.projection_error > _PROJECTION_ERROR:
        found.append(
            f"New points are placed with an error of {report.projection_error:.0%}; keep more landmarks."
        )
    if report.residual_variance and report.residual_variance[-1] > _RESIDUAL_VARIANCE:
        found.append(
            f"The coordinates miss {report.residual_variance[-1]:.0%} of the variance in geodesic distance."
        )
    if manifest.settings.method in PICTURES:
        found.append("This is a picture: the sizes of clusters and the distances between them mean nothing.")
    return found + [f"It was held back, as {reason}." for reason in report.held_back]


def _notes(manifest: Manifest) -> list[str]:
    report = manifest.report
    quality = manifest.report.quality
    count = manifest.settings.n_components
    found = []
    if quality and quality.harmonics:
        found.append(f"{_components(quality.harmonics, 'only repeat')} the earlier ones, as harmonics.")
    if len(report.gaps) >= count and report.gaps[count - 1] < _SMALL_GAP:
        found.append(f"Component {count} is nearly tied with the next, so its direction is partly arbitrary.")
    if report.drift and report.drift.backfill:
        found.append(
            f"Stored coordinates are up to {report.drift.since_backfill:.0%} off; compute them again."
        )
    return found


def _components(numbers: list[int], verb: str = "sit") -> str:
    if len(numbers) == 1:
        return f"Component {numbers[0]} {verb}s"
    return f"Components {', '.join(map(str, numbers[:-1]))} and {numbers[-1]} {verb}"

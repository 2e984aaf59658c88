"""What `diagnose` returns, and the same in words."""

from typing import Any

from eigenfold_core.manifest import Record
from eigenfold_core.quality import HIGH_DIMENSION, is_noise

USUAL_NEIGHBORS = 15


class Scale(Record):
    """Two estimates of the intrinsic dimension, within a radius that holds so many sampled rows."""

    neighbors: int
    radius: float
    likelihood: float
    ratio: float


class Trial(Record):
    """A diffusion map of the sample with one neighbour count or one bandwidth."""

    value: float
    pieces: int | None  # None where the graph falls apart
    suspect_edges: int
    change: float | None  # of the leading coordinates, from the trial before


class Suspect(Record):
    rows: tuple[int, int]
    length: float
    detour: float  # at least this far along the data


class Diagnosis(Record):
    rows: int
    distinct_rows: int  # an estimate where it exceeds the sample
    sample: int
    dimension: float
    shuffled_dimension: float
    scales: list[Scale]
    n_neighbors: int  # that `pieces` and `suspects` are for
    pieces: list[int]  # the sizes of the largest 100, in sampled rows
    n_pieces: int
    suspects: list[Suspect]  # the worst 100
    n_suspects: int
    neighbor_trials: list[Trial]
    bandwidth_trials: list[Trial]
    stable_neighbors: tuple[int, int] | None
    stable_bandwidths: tuple[float, float] | None
    suggested: dict[str, Any]  # keywords for `fit`
    verdict: list[str]


def verdict_on(found: Diagnosis) -> list[str]:
    finest = found.scales[0].likelihood
    lines = [dimension_in_words(found.dimension, found.shuffled_dimension)]
    if finest > 1.3 * found.dimension:
        lines.append(f"At the finest scale the dimension is {finest:.1f}, so noise thickens the manifold.")
    if found.n_suspects:
        lines.append(
            f"With {found.n_neighbors} neighbours, {found.n_suspects:,} edges look like short circuits: "
            "they join rows that are far apart along the data. Isomap suffers most from those."
        )
    if found.n_pieces > 1:
        lines.append(
            f"With {found.n_neighbors} neighbours the graph has {found.n_pieces:,} pieces, "
            "and the first coordinates will only tell them apart."
        )
    if (copies := 1 - found.distinct_rows / found.rows) > (0.05 if found.distinct_rows > found.sample else 0):
        lines.append(f"About {copies:.1%} of the rows are copies. They count as density, not as neighbours.")
    for what, span in (("neighbour counts", found.stable_neighbors), ("bandwidths", found.stable_bandwidths)):
        lines.append(
            f"The leading coordinates are stable for {what} from {span[0]:.3g} to {span[1]:.3g}."
            if span
            else f"No range of {what} gives stable coordinates."
        )
    if (denser := found.distinct_rows / found.sample) > 1.2:
        lines.append(
            f"This is a sample of {found.sample:,} rows. All the rows lie {denser:.2g} times as densely, "
            "so they bear that many times more neighbours."
        )
    return lines


def dimension_in_words(dimension: float, shuffled: float) -> str:
    if is_noise(dimension, shuffled):
        return (
            f"There is no low-dimensional structure: the rows have about {dimension:.0f} dimensions, "
            f"and {shuffled:.0f} once each feature is shuffled. Any pattern in an embedding is an artefact."
        )
    if dimension > HIGH_DIMENSION:
        return (
            f"The rows have {dimension:.0f} dimensions or more; above {HIGH_DIMENSION}, estimates run low. "
            "A few coordinates can show their groups, but not their geometry."
        )
    return f"The rows lie near a manifold of about {dimension:.1f} dimensions."

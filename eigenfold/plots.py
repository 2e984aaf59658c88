"""Charts of a model, drawn with matplotlib onto given axes. No pyplot state is touched."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eigenfold_core.errors import InputError
from eigenfold_core.extras import optional
from eigenfold_core.manifest import Manifest
from eigenfold_core.settings import SPECTRAL
from eigenfold_core.store import Version
from eigenfold_workers.inputs.labels import Column, as_text

BLUE, GREY = "#2b6cb0", "#a0a7b0"
_DOT = (0.17, 0.42, 0.69)  # BLUE, as red, green and blue
_MOST_DOTS = 20_000  # above this, rows are shaded by density
_PIXELS = (200, 500)  # along a side: about the root of the rows, within these
_MOST_CATEGORIES = 19


def new_axes(width: float, height: float) -> Any:
    axes = optional("matplotlib.figure", "plot").Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def telling_components(manifest: Manifest) -> tuple[int, int]:
    """The first two, from 1, that are neither harmonics nor on a few rows."""
    quality, count = manifest.report.quality, manifest.settings.n_components
    poor = {*quality.harmonics, *quality.localised} if quality else set()
    first, second = sorted([*sorted(range(1, count + 1), key=poor.__contains__), 1][:2])
    return first, second


def draw_embedding(
    axes: Any, version: Version, components: Sequence[int], colors: Column | None, label: str
) -> None:
    """It holds one chunk of rows at a time, and the picture."""
    stored, count = version.array("embedding"), version.manifest.settings.n_components
    if len(components) != 2 or not all(1 <= number <= count for number in components):
        raise InputError(f"components cannot be {tuple(components)}: give two numbers from 1 to {count}")
    step, columns = stored.record.chunk_rows, [number - 1 for number in components]
    palette = _Palette(colors, step) if colors else None

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        batches = colors(step) if colors else None
        for chunk in range(stored.n_chunks):
            points = stored.read_chunk(chunk)[:, columns].astype(np.float64)
            yield points, palette(next(batches)) if palette and batches else np.tile(_DOT, (len(points), 1))

    if stored.record.shape[0] <= _MOST_DOTS:
        points, rgb = map(np.concatenate, zip(*chunks(), strict=True))
        order = np.random.default_rng(0).permutation(len(points))  # so that no group hides the others
        size = np.clip(30_000 / len(points), 2, 24)
        axes.scatter(*points[order].T, s=size, c=rgb[order], linewidths=0, alpha=0.85, rasterized=True)
    else:
        parts = (stored.read_chunk(chunk)[:, columns].T.copy() for chunk in range(stored.n_chunks))
        ends = np.array([[part.min(axis=1), part.max(axis=1)] for part in parts], np.float64)
        pixels = int(np.clip(stored.record.shape[0] ** 0.5, *_PIXELS))
        _shade(axes, chunks(), ends[:, 0].min(axis=0), ends[:, 1].max(axis=0), pixels)
    axes.set(xlabel=f"component {components[0]}", ylabel=f"component {components[1]}")
    if palette:
        palette.explain(axes, label)


def draw_spectrum(axes: Any, manifest: Manifest) -> None:
    is_spectral, quality = manifest.settings.method in SPECTRAL, manifest.report.quality
    values = np.abs(1 - np.array(manifest.eigenvalues) if is_spectral else np.array(manifest.eigenvalues))
    numbers = 1 + np.arange(len(values))
    is_spare = numbers > manifest.settings.n_components
    is_harmonic = np.isin(numbers, quality.harmonics if quality else [])
    for name, shown, style in (
        ("kept", ~is_spare & ~is_harmonic, {"color": BLUE}),
        ("harmonic", is_harmonic, {"color": BLUE, "markerfacecolor": "white"}),
        ("spare", is_spare, {"color": GREY}),
    ):
        if shown.any():
            axes.plot(numbers[shown], values[shown], "o", label=name, **style)
    is_wide = values.min() > 0 and values.max() > 100 * values.min()
    axes.set(xlabel="component", ylabel="1 − eigenvalue" if is_spectral else "eigenvalue")
    axes.set_yscale("log" if is_wide else "linear")
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False)


def draw_times(axes: Any, manifest: Manifest) -> None:
    stages, seconds = zip(*reversed(manifest.report.seconds.items()), strict=True)
    axes.bar_label(axes.barh(stages, seconds, color=BLUE), fmt="{:.2f}", padding=3)
    axes.set(xlabel="seconds")
    axes.margins(x=0.15)


def draw_drift(axes: Any, history: Sequence[Manifest]) -> None:
    drifts = [manifest.report.drift for manifest in history]
    for field, name, color in (
        ("after", "from the version before", BLUE),
        ("since_first", "from the first", GREY),
    ):
        moved = [100 * getattr(drift, field, 0) for drift in drifts]
        axes.plot(range(1, len(history) + 1), moved, "o-", color=color, label=name)
    axes.set(xlabel="version, oldest first", ylabel="drift, % of the spread")
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False)


def _shade(
    axes: Any, chunks: Iterator[tuple[np.ndarray, np.ndarray]], low: np.ndarray, high: np.ndarray, pixels: int
) -> None:
    """Each pixel gets its rows' mean colour, as opaque as its count ranks among the others'."""
    size, sums = np.where(high > low, high - low, 1), np.zeros((4, pixels**2))
    for points, rgb in chunks:
        across, up = np.minimum(((points - low) / size * pixels).astype(np.int64), pixels - 1).T
        for total, weights in zip(sums, (*rgb.T, None), strict=True):
            total += np.bincount(up * pixels + across, weights, pixels**2)
    counts = sums[3]
    ranks = np.searchsorted(np.sort(counts[counts > 0]), counts, side="right") / np.count_nonzero(counts)
    image = np.vstack([sums[:3] / np.maximum(counts, 1), (0.35 + 0.65 * ranks) * (counts > 0)]).T.clip(0, 1)
    extent = low[0], low[0] + size[0], low[1], low[1] + size[1]
    axes.imshow(image.reshape(pixels, pixels, 4), origin="lower", extent=extent, aspect="auto")
    axes.use_sticky_edges = False
    axes.margins(0.02)


class _Palette:
    """A scale for numbers, and a colour each for the commonest of few or of textual values."""

    def __init__(self, column: Column, step: int) -> None:
        self._library = optional("matplotlib", "plot")
        sample = np.concatenate([batch[:: 1 + len(batch) // 5000] for batch in column(step)])
        self._names: dict[str, int] | None = None
        if sample.dtype.kind == "f" or (
            sample.dtype.kind in "iu" and len(np.unique(sample)) > _MOST_CATEGORIES
        ):
            finite = sample[np.isfinite(sample)]
            self._range = optional("matplotlib.colors", "plot").Normalize(
                *np.quantile(finite if len(finite) else [0], [0.01, 0.99])
            )
            return
        common = [name for name, _ in Counter(as_text(sample)).most_common(_MOST_CATEGORIES)]
        ordered = sorted(common, key=lambda name: (len(name) if name.isdigit() else 0, name))
        self._names = {name: number for number, name in enumerate(ordered)}
        colours = np.array(self._library.colormaps["tab20"].colors)
        self._colours = np.vstack([colours[::2], np.delete(colours[1::2], 7, axis=0), [0.8] * 3])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self._names is None:
            rgba = self._library.colormaps["viridis"](self._range(values.astype(np.float64)))
            return np.where(rgba[:, 3:] > 0, rgba[:, :3], 0.8)
        return self._colours[[self._names.get(name, -1) for name in as_text(values)]]

    def explain(self, axes: Any, label: str) -> None:
        """Users' words are shown as they are, never read as mathematics."""
        if self._names is None:
            scale = optional("matplotlib.cm", "plot").ScalarMappable(self._range, "viridis")
            axes.figure.colorbar(scale, ax=axes, shrink=0.7).set_label(label, parse_math=False)
            return
        marks = [axes.plot([], [], "o", color=self._colours[number])[0] for number in self._names.values()]
        names = [name[:40] or "(none)" for name in self._names]
        legend = axes.legend(
            marks, names, title=label, frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
        )
        for text in (*legend.get_texts(), legend.get_title()):
            text.set_parse_math(False)

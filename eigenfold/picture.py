"""The demo's picture, as SVG, which needs no plotting library."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

import numpy as np

_SIDE, _MARGIN = 440, 30


@dataclass(frozen=True)
class Panel:
    title: str
    points: np.ndarray  # (rows, 2)
    marked: np.ndarray  # drawn larger, in rings


def draw(panels: list[Panel], values: np.ndarray, marked_values: np.ndarray) -> str:
    """Scatter plots side by side, coloured by the same values."""
    hues = [np.interp(v, (values.min(), values.max()), (250, 10)) for v in (values, marked_values)]
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_SIDE * len(panels)} {_SIDE}">']
    parts.append('<rect width="100%" height="100%" fill="white"/>')
    for number, panel in enumerate(panels):
        low, size = panel.points.min(axis=0), np.ptp(panel.points, axis=0)
        dots, rings = (
            _MARGIN + (_SIDE - 2 * _MARGIN) * (p - low) / size for p in (panel.points, panel.marked)
        )
        parts.append(f'<g transform="translate({number * _SIDE})" font-family="sans-serif" font-size="14">')
        parts.append(f'<text x="{_MARGIN}" y="20">{escape(panel.title)}</text>')
        parts += [
            *_circles(dots, hues[0], 1.8),
            '<g stroke="black">',
            *_circles(rings, hues[1], 3.5),
            "</g></g>",
        ]
    return "\n".join([*parts, "</svg>\n"])


def _circles(points: np.ndarray, hues: np.ndarray, radius: float) -> Iterator[str]:
    for (x, y), hue in zip(points, hues, strict=True):
        yield f'<circle cx="{x:.1f}" cy="{_SIDE - y:.1f}" r="{radius}" fill="hsl({hue:.0f},75%,52%)"/>'

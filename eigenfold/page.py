"""The report: one HTML page that needs no network, with the verdict first. Also a model's notebook view."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from eigenfold import plots
from eigenfold.model import Model
from eigenfold.summary import summary
from eigenfold.verdict import verdict_of
from eigenfold_core.extras import optional
from eigenfold_core.manifest import Manifest
from eigenfold_core.settings import PICTURES


def report_page(
    model: Model, history: Sequence[Manifest], color: Any, components: Sequence[int] | None
) -> str:
    """`history` is the store's versions up to this one."""
    manifest, quality, count = model.manifest, model.report.quality, model.settings.n_components
    verdict, sections = verdict_of(manifest), {}
    sections["Embedding"] = _chart(
        "Every row, in two of its coordinates", 8.6, 6, lambda axes: model.plot(color, components, axes)
    )
    if model.settings.method not in PICTURES:
        gaps = sorted(enumerate(model.report.gaps[:count], 1), key=lambda pair: -pair[1])[:3]
        widest = ", ".join(f"after {number} ({gap:.0%})" for number, gap in gaps)
        sections["Spectrum"] = _chart("Eigenvalues", 8.6, 3, lambda axes: plots.draw_spectrum(axes, manifest))
        sections["Spectrum"] += (
            f"<p>The widest gaps, which are the natural places to cut: {widest or 'none'}.</p>"
        )
    if quality:
        scores = {
            "trustworthiness": f"{quality.trustworthiness:.3f} (PCA: {quality.pca_trustworthiness:.3f})",
            "continuity": f"{quality.continuity:.3f} (PCA: {quality.pca_continuity:.3f})",
            "intrinsic dimension": f"{quality.dimension:.1f}",
            "with shuffled features": f"{quality.shuffled_dimension:.1f}",
        }
        if variances := model.report.residual_variance:
            scores["residual variance"] = ", ".join(
                f"{v:.3f} with {n}" for n, v in enumerate(variances[:6], 1)
            )
        sections["Dimension and neighbourhoods"] = _table(scores) + (
            f"<p>Measured on {quality.sample:,} rows. Trustworthiness is 1 if rows that are near in the "
            "embedding are near in the input, and continuity if the reverse holds. Chance gives 0.5.</p>"
        )
    sections["Stage times"] = _chart(
        "Seconds by stage", 8.6, 3, lambda axes: plots.draw_times(axes, manifest)
    )
    sections["Drift"] = "<p>No earlier version is stored, so there is no drift to show.</p>"
    if len(history) > 1:
        sections["Drift"] = _chart(
            "Drift across versions", 8.6, 3, lambda axes: plots.draw_drift(axes, history)
        )
    sections["The fit"] = _table(
        {"input": manifest.input.source or "an array in memory"} | summary(manifest, judged=False)
    )
    return Template((files("eigenfold") / "page.html").read_text(encoding="utf-8")).substitute(
        title=escape(f"{model.settings.method} of {model.report.rows:,} rows"),
        version=escape(model.version),
        level=verdict.level,
        headline=escape(verdict.headline),
        findings=_list([*verdict.cautions, *verdict.notes]),
        sections="\n".join(f"<section><h2>{title}</h2>{body}</section>" for title, body in sections.items()),
    )


def notebook_view(manifest: Manifest) -> str:
    verdict = verdict_of(manifest)
    findings = _list([*verdict.cautions, *verdict.notes])
    return f"<div><b>{escape(verdict.headline)}</b>{findings}{_table(summary(manifest, judged=False))}</div>"


def _chart(description: str, width: float, height: float, draw: Callable[[Any], object]) -> str:
    """SVG within an image, where no script can run. The browser sets its text, in any alphabet."""
    axes, svg = plots.new_axes(width, height), io.BytesIO()
    draw(axes)
    with optional("matplotlib", "plot").rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        axes.figure.savefig(svg, format="svg", dpi=144)
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{encoded}">'


def _list(lines: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _table(fields: Mapping[str, object]) -> str:
    cell = '<{0} style="text-align: left">{1}</{0}>'.format
    rows = (
        f"<tr>{cell('th', escape(name))}{cell('td', escape(str(value)))}</tr>"
        for name, value in fields.items()
    )
    return f"<table>{''.join(rows)}</table>"

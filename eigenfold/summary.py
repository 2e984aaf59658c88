"""What a fit measured, as the lines that the commands, the report and a notebook show."""

from eigenfold.verdict import verdict_of
from eigenfold_core.manifest import Manifest


def summary(manifest: Manifest, judged: bool = True) -> dict[str, object]:
    report, settings, drift = manifest.report, manifest.settings, manifest.report.drift
    copies = report.rows - (report.distinct_rows or report.rows)
    fields: dict[str, object] = {
        "version": manifest.version,
        "method": settings.method,
        "rows": f"{report.rows:,} x {manifest.input.features:,}"
        + (f", {copies:,} of them copies" if copies else ""),
    }
    if report.recall is not None and report.n_pieces:
        fields["recall"] = f"{report.recall:.3f} of {report.n_neighbors} neighbours, measured on a sample"
        joined = f", joined by {_count(report.n_pieces - 1, 'weak link')}" if report.links else ""
        islands = (
            f"; {_count(report.n_islands, 'small island')} placed by projection" if report.n_islands else ""
        )
        fields["graph"] = f"{_count(report.n_pieces, 'connected piece')}{joined}{islands}"
    if report.bandwidth is not None:
        fields["bandwidth"] = f"{report.bandwidth:.4g}"
    first, last = manifest.eigenvalues[0], manifest.eigenvalues[settings.n_components - 1]
    fields["components"] = f"{settings.n_components}, eigenvalues {first:.9g} to {last:.9g}"
    how = f"{report.solver}, {report.passes} passes" if report.passes else report.solver
    if report.residuals:
        fields["residuals"] = (
            f"at most {max(report.residuals):.1e}, for an error of {max(report.errors):.2%} ({how})"
        )
    if report.cluster_sizes:
        fields["clusters"] = ", ".join(f"{size:,}" for size in report.cluster_sizes) + " rows"
    landmarks = f" with {report.landmarks:,} landmarks" if report.landmarks else ""
    fields["projection error"] = f"{report.projection_error:.2%}{landmarks}"
    if drift:
        fields["drift"] = f"{drift.after:.1%} from {drift.aligned_to} ({drift.before:.0%} unaligned)"
        advice = "compute stored coordinates again" if drift.backfill else "not needed"
        fields["back-fill"] = f"{advice}: they are up to {drift.since_backfill:.1%} off"
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in report.seconds.items())
    fields["time"] = f"{sum(report.seconds.values()):.1f} s ({stages})"
    if judged:
        verdict = verdict_of(manifest)
        fields["verdict"] = " ".join([verdict.headline, *verdict.cautions])
    return fields


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"

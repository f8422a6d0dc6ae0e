"""Traces, and a comparison of two, as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from lightning_prof.analysis.comparison.trace_comparison import TraceComparison
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.traces import bottleneck
from lightning_prof.analysis.units import duration, plural
from lightning_prof.report import findings_text, trace_data, trace_sections
from lightning_prof.report.layout import bar, paragraph, table
from lightning_prof.report.trace_data import TraceReport
from lightning_prof.report.trace_sections import Section
from lightning_prof.store.run_data import RunData
from lightning_prof.store.trace_figures import TraceFigures

_MOST_ROWS = 8
_MOST_FILES = 16
_MOST_NOTES = 12


def render(report: TraceReport) -> str:
    figures = report.shown.figures
    verdict = paragraph(bottleneck.verdict(figures), "")
    parts = [
        paragraph(f"Trace report: {', '.join(facts(report))}", "", "  "),
        verdict,
        list(findings_text.render(report.findings, figures.span_s)),
    ]
    if len(report.files) > 1:
        parts += [_table(each, _MOST_FILES) for each in trace_sections.of_files(report.files, report.across)]
        parts.append(paragraph(f"The verdict and all that follows are of {report.shown.path}.", ""))
    parts += [list(device_time(figures)), *(_table(each, _MOST_ROWS) for each in trace_sections.of_trace(figures))]
    parts.append([line for note in report.notes[:_MOST_NOTES] for line in paragraph(note, "Note: ")])
    return _joined(parts)


def facts(report: TraceReport) -> list[str]:
    figures = report.shown.figures
    found = [figures.device or "", plural(len(report.files), "file") if len(report.files) > 1 else ""]
    if len(report.files) == 1 and figures.rank is not None and (figures.world_size or 0) > 1:
        found.append(f"rank {figures.rank} of {figures.world_size}")
    found += [plural(len(figures.steps), "step") if figures.steps else "", duration(figures.span_s)]
    return list(filter(None, found))


def device_time(figures: TraceFigures, indent: str = "") -> Iterator[str]:
    time = figures.time
    if time is None or not time.span_s:
        return
    yield f"{indent}Where the device's time went"
    for name, seconds in trace_sections.parts_of(time).items():
        share = seconds / time.span_s
        if seconds:
            yield f"{indent}  {name:<22}{duration(seconds):>10}{share:>8.1%}  {bar(share, 50)}".rstrip()


def in_a_capture(figures: TraceFigures, run: RunData, limits: Thresholds) -> Iterator[str]:
    yield from paragraph(bottleneck.verdict(figures))
    yield from findings_text.render(trace_data.findings_of(figures, run, limits), figures.span_s, "  ")
    yield from device_time(figures, "  ")
    for section in trace_sections.of_device(figures):
        yield from _table(section, _MOST_ROWS, "  ")
    for note in trace_data.notes_of(figures):
        yield from paragraph(note)


def _table(section: Section, most: int, indent: str = "") -> list[str]:
    if not section.rows:
        return []
    rows = [[f"{indent}  {name}", *cells] for name, *cells in section.rows[:most]]
    if more := len(section.rows[most:]):
        rows.append([f"{indent}  ({more:,} more)"])
    return table([indent + section.headings[0], *section.headings[1:]], rows)


def _joined(parts: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def render_comparison(comparison: TraceComparison) -> str:
    sides = {"A: ": comparison.a_runs, "B: ": comparison.b_runs}
    return _joined(
        [
            [line for label, paths in sides.items() for line in paragraph(", ".join(paths), label)],
            paragraph(trace_sections.headline(comparison), ""),
            *(_table(each, _MOST_ROWS) for each in trace_sections.of_comparison(comparison)),
            [line for warning in comparison.warnings for line in paragraph(warning, "Warning: ")],
        ]
    )

"""One HTML file that works offline."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import resources
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from lightning_prof.action_names import parse
from lightning_prof.analysis import captures, units
from lightning_prof.analysis.account import IN_STAGE, ActionRow, Tree
from lightning_prof.analysis.comparison.run_comparison import Comparison, flat_settings
from lightning_prof.analysis.comparison.trace_comparison import TraceComparison
from lightning_prof.analysis.data.batch_making import LoadingRow
from lightning_prof.analysis.data.item_parts import ItemPart
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.lines.sampled import LineRow
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.traces import bottleneck
from lightning_prof.report import (
    call_tree,
    capture_text,
    charts,
    comparison_text,
    findings_text,
    hardware_text,
    text,
    trace_data,
    trace_sections,
    trace_text,
)
from lightning_prof.report.data import RankRow, Report, all_notes, report_of
from lightning_prof.report.trace_data import TraceReport
from lightning_prof.store.json_files import to_plain
from lightning_prof.store.results import StacksResult
from lightning_prof.store.run_data import RankData, RunData

_MOST_FLAMES = 2
_MOST_ROWS = 2000
_MOST_STEPS = 300
_MOST_OTHER_RANKS = 3


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_prof.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=units.duration, number=units.number, size=units.size)
    environment.globals.update(short_place=sampled.short_place, most_rows=_MOST_ROWS)
    environment.globals.update(effect=findings_text.effect, alternative=findings_text.alternative)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = resources.files("lightning_prof.report") / "assets"
    environment.globals["asset"] = lambda name: Markup((assets / name).read_text(encoding="utf-8"))
    return environment


def _rendered(template: str, **context: Any) -> str:
    return _templates().get_template(template).render(context)


def _page(template: str, title: str, about: Sequence[str | None], **context: Any) -> str:
    """`about` tells its tab from those of other pages."""
    names = [str(each).rstrip("/").rpartition("/")[2] for each in about if each]
    page = _rendered(template, title=title, tab_title=" · ".join([*names, title]), **context)
    return page.encode(errors="replace").decode()


class _Rank(NamedTuple):
    label: str
    sections: Markup
    drawn: dict[str, Any]


def render(run: RunData, limits: Thresholds) -> str:
    report = report_of(run, limits)
    slowest = max(report.ranks, key=attrgetter("own_work_s"))
    ranks = [_of_rank(run, report, slowest.rank)]
    for part in _also_shown(run, report):
        alone = RunData(run.manifest, [part], run.folder, only_rank=True)
        ranks.append(_of_rank(alone, report_of(alone, limits), slowest.rank))
    drawn = {
        "ranks": [each.drawn for each in ranks],
        "heat": charts.rank_heat(run),
        "layers": charts.layers(run),
        "flames": _captured_flames(run),
    }
    rank_rows = [
        {**to_plain(row), **row.phases, "name": f"rank {row.rank}", "type": _rank_facts(row)} for row in report.ranks
    ]
    return _page(
        "run.html",
        text.title(run),
        [run.lead.settings.model, report.path],
        facts=text.facts(run, report),
        data=report,
        nothing_found=text.nothing_found(run, report, limits),
        ranks=ranks,
        rank_rows=sorted(rank_rows, key=itemgetter("own_work_s"), reverse=True) if len(rank_rows) > 1 else [],
        rank_columns=[("own work", "own_work_s", "time"), ("wall", "wall_s", "time")]
        + [(phase, phase, "time") for phase in hardware_text.RANK_PHASES],
        slowest_rank=f"The slowest is rank {slowest.rank}, by its own work.",
        modules=[to_plain(row) for row in report.modules],
        **_operators(run, limits),
        settings=flat_settings(run),
        notes=all_notes(run, report),
        drawn=drawn,
    )


def _rank_facts(row: RankRow) -> str:
    return row.host if row.complete else f"{row.host}, {row.status}"


def _also_shown(run: RunData, report: Report) -> list[RankData]:
    """The ranks that findings name, and then the slowest."""
    by_work = sorted(report.ranks, key=attrgetter("own_work_s"), reverse=True)
    parts = {part.rank: part for part in run.ranks[1:] if not part.totals_only}
    ranks = [*(each.rank for each in report.findings), *(each.rank for each in by_work)]
    wanted = dict.fromkeys(rank for rank in ranks if rank in parts)
    return [part for rank, part in parts.items() if rank in list(wanted)[:_MOST_OTHER_RANKS]]


def _of_rank(run: RunData, report: Report, slowest_rank: int) -> _Rank:
    """Of the run's lead."""
    part = run.lead
    median_s = report.steps[run.main_loop].median_s or 0.0
    drawn = {
        "steps": charts.step_times(run, median_s),
        "opened": charts.opened_steps(run, median_s),
        "gauges": charts.gauges(part),
        "flames": _sampled_flames(part),
    }
    tree = Tree(part)
    sections = _rendered(
        "rank.html",
        data=report,
        phases=[(phase, s) for phase, s in sorted(report.phases.items(), key=lambda item: -item[1]) if s],
        actions=[_action(tree, row) for row in sorted(report.actions, key=_weight_s, reverse=True)],
        batch=text.batch_text(report, run.main_loop),
        memory=text.memory_text(report),
        lines=[_line(row) for row in report.lines],
        loading=[_part_of_loading(row) for row in report.loading],
        hardware="\n".join(hardware_text.render(report, with_ranks=False)),
        drawn=drawn,
    )
    return _Rank(f"rank {part.rank}" + (", the slowest" if part.rank == slowest_rank else ""), Markup(sections), drawn)


def _action(tree: Tree, row: ActionRow) -> dict[str, Any]:
    """By the name that findings use, with the framework's beside it."""
    action = parse(row.name)
    own_name = tree.own_name_of(row.name) if action.is_core else action.short
    return {**to_plain(row), "short": own_name, "type": "" if own_name.endswith(action.short) else action.short}


def _line(row: LineRow) -> dict[str, Any]:
    where = "workers" if row.where == "workers" else row.phase
    label = f"{sampled.short_place(row.file, row.line)} ({where})"
    return {**to_plain(row), "name": f"{row.file}:{row.line} in {row.function}", "label": label, "type": row.source}


def _part_of_loading(row: LoadingRow) -> dict[str, Any]:
    return {"name": str(ItemPart(row.part, row.name)), "type": f"{row.loop}, {row.where}", "total_s": row.total_s}


def _weight_s(row: ActionRow) -> float:
    return row.self_s if row.where == IN_STAGE else row.total_s


def _sampled_flames(part: RankData) -> list[charts.Chart]:
    by_title = {"The training thread": sampled.of_training(part), "The loader's workers": sampled.of_workers(part)}
    return [
        {"title": f"{title}, sampled over the whole run", "root": root, "estimated": False}
        for title, stacks in by_title.items()
        if (root := charts.flame(call_tree.of_samples(stacks)))
    ]


def _captured_flames(run: RunData) -> list[charts.Chart]:
    part = captures.first_with_captures(run)
    entries = [entry for entry in part.captures if entry.tool in ("python", "sample")][-_MOST_FLAMES:]
    flames = []
    for entry, result in captures.with_results(part, entries):
        if isinstance(result, StacksResult) and (root := charts.flame(call_tree.call_tree(result))):
            title = capture_text.heading(entry, run.world_size)
            flames.append({"title": title, "root": root, "estimated": entry.tool == "python"})
    return flames


def _operators(run: RunData, limits: Thresholds) -> dict[str, Any]:
    """Of the latest trace of the stage's own loop, or else of any."""
    traces = list(captures.traces(captures.first_with_captures(run, "torch")))
    if not traces:
        return {"operators": [], "on_device": False, "device_sections": []}
    entry, result = ([each for each in traces if each[0].loop == run.main_loop] or traces)[-1]
    ranked = sorted(result.operators, key=lambda row: -row.self_cpu_s - row.self_device_s)
    return {
        "operators": [to_plain(row) for row in ranked],
        "on_device": result.has_device,
        "device_verdict": "" if result.figures is None else bottleneck.verdict(result.figures),
        "device_findings": [] if result.figures is None else trace_data.findings_of(result.figures, run, limits),
        "traced_s": result.figures and result.figures.span_s,
        "device_sections": [] if result.figures is None else list(trace_sections.of_device(result.figures)),
        "trace_title": capture_text.heading(entry, run.world_size),
    }


def render_comparison(comparison: Comparison) -> str:
    return _page(
        "comparison.html",
        "Comparison of two runs",
        [comparison.a_runs[0], comparison.b_runs[0]],
        comparison=comparison,
        headline=comparison_text.headline(comparison),
        tables=comparison_text.sections(comparison),
    )


def render_traces(report: TraceReport) -> str:
    figures = report.shown.figures
    times = {"all": figures.time, **{f"step {each.step}": each.device for each in figures.steps[:_MOST_STEPS]}}
    return _page(
        "trace.html",
        "Trace report",
        [report.shown.path],
        facts=trace_text.facts(report),
        report=report,
        span_s=figures.span_s,
        verdict=bottleneck.verdict(figures),
        is_fine=bottleneck.bound(figures) == "compute",
        times={
            name: (time.span_s, trace_sections.parts_of(time)) for name, time in times.items() if time and time.span_s
        },
        of_files=list(trace_sections.of_files(report.files, report.across)) if len(report.files) > 1 else [],
        sections=list(trace_sections.of_trace(figures)),
    )


def render_trace_comparison(comparison: TraceComparison) -> str:
    return _page(
        "comparison.html",
        "Comparison of two traces",
        [comparison.a_runs[0], comparison.b_runs[0]],
        comparison=comparison,
        headline=trace_sections.headline(comparison),
        tables=list(trace_sections.of_comparison(comparison)),
    )

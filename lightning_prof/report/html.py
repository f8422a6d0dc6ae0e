"""One HTML file that works offline."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from lightning_prof.actions import parse
from lightning_prof.analysis import captures, units
from lightning_prof.analysis.comparison import flat
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.report import capture_text, charts, comparison_text, hardware_text, text
from lightning_prof.report.data import notes, to_dict
from lightning_prof.store.run import Record, RunData

_MOST_ROWS = 300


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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = resources.files("lightning_prof.report") / "assets"
    environment.globals["asset"] = lambda name: Markup((assets / name).read_text(encoding="utf-8"))
    return environment


def _page(template: str, **context: Any) -> str:
    return _templates().get_template(template).render(context).encode(errors="replace").decode()


def render(run: RunData, limits: Thresholds) -> str:
    data = to_dict(run, limits)
    median_s = data["steps"][run.main_loop]["median_s"] or 0.0
    results = captures.of_first_rank(run)
    traces = sorted(
        (pair for pair in results if "operators" in pair[1]), key=lambda pair: pair[0]["loop"] == run.main_loop
    )
    flames = [(entry, charts.flame(result)) for entry, result in results if "stacks" in result][-2:]
    drawn = {
        "steps": charts.step_times(run, median_s),
        "opened": charts.opened_steps(run, median_s),
        "heat": charts.rank_heat(run),
        "gauges": charts.gauges(run.lead),
        "flames": [
            {"title": capture_text.heading(entry, run.world_size), "root": root, "estimated": entry["tool"] == "python"}
            for entry, root in flames
            if root
        ],
    }
    trace = traces[-1] if traces else None
    return _page(
        "run.html",
        title=text.title(run),
        facts=text.facts(run, data),
        data=data,
        nothing_found=text.nothing_found(run, limits),
        phases=[(phase, s) for phase, s in sorted(data["phases"].items(), key=lambda item: -item[1]) if s],
        actions=[
            {**row, "short": parse(row["name"]).short}
            for row in sorted(
                data["actions"], key=lambda row: -row["self_s"] if row["where"] == "stage" else -row["total_s"]
            )[:_MOST_ROWS]
        ],
        modules=data["modules"][:_MOST_ROWS],
        trace_title=trace and capture_text.heading(trace[0], run.world_size),
        operators=sorted(trace[1]["operators"], key=lambda row: -row["self_cpu_s"] - row["self_device_s"])[:_MOST_ROWS]
        if trace
        else [],
        on_device=bool(trace and trace[1]["has_device"]),
        hardware="\n".join(hardware_text.render(data)),
        settings=flat({**data["settings"], "versions": data["versions"]}),
        notes=notes(run),
        drawn=drawn,
    )


def render_comparison(comparison: Record) -> str:
    headline, tables = comparison_text.headline(comparison), comparison_text.tables(comparison)
    return _page(
        "comparison.html", title="Comparison of two runs", comparison=comparison, headline=headline, tables=tables
    )

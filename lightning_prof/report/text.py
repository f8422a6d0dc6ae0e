"""The report for a terminal or a log."""

from __future__ import annotations

import time
from collections.abc import Iterator

from lightning_prof.actions import STEP_HOOKS
from lightning_prof.analysis import account
from lightning_prof.analysis.diagnosis import checked
from lightning_prof.analysis.thresholds import Thresholds
from lightning_prof.analysis.units import brief_duration, duration, number, plural, size
from lightning_prof.report import capture_text, hardware_text
from lightning_prof.report.data import to_dict
from lightning_prof.report.layout import WIDTH, bar, clean, fit, paragraph, table
from lightning_prof.store.run import Record, RunData

FOLD_BELOW = 0.005
_ALWAYS_SHOWN = (*STEP_HOOKS, "backward", "optimizer_step", "batch_to_device", "run_training_batch")
_SHORT_RUN = 4  # times the least saving
_MOST_NOTES = 12
_MOST_BESIDE = 20
_MOST_INDENT = 12
_ENDINGS = {"finished": "", "running": "still running", "died": "died without finishing"}


def render(run: RunData, limits: Thresholds, extended: bool = True) -> str:
    data = to_dict(run, limits)
    if not data["wall_s"] and not data["actions"]:
        return f"{title(run)}\nNothing was recorded yet: no stage has run and no action was timed.\n"
    sections = [
        _heading(run, data),
        _verdict(run, data, limits),
        _account(data),
        _steps(data),
        hardware_text.render(data),
        _tree(run, extended),
        _beside(data),
        capture_text.render(run),
        _notes(data),
    ]
    return "\n\n".join("\n".join(lines) for lines in map(list, sections) if lines) + "\n"


def title(run: RunData) -> str:
    return f"{run.stage.upper()} Profiler Report" if run.stage else "Profiler Report"


def facts(run: RunData, data: Record) -> list[str]:
    found = [duration(data["wall_s"])]
    if run.world_size > 1:
        found.append(f"rank {run.lead.rank} of {run.world_size}")
    if ending := _ENDINGS.get(data["status"], f"{data['status']} ({data['error']})"):
        found.append(ending)
    if data["status"] == "died":
        found.append(
            time.strftime("last seen %Y-%m-%d %H:%M:%S UTC", time.gmtime(run.lead.state["updated_unix_ns"] / 1e9))
        )
    return found


def _heading(run: RunData, data: Record) -> list[str]:
    return paragraph(f"{title(run)}: {', '.join(facts(run, data))}", "", "  ")


def saving(finding: Record, wall_s: float) -> str:
    return f"Saves about {duration(finding['saving_s'])} of {duration(wall_s)}." if finding["saving_s"] else ""


def nothing_found(run: RunData, limits: Thresholds) -> str:
    if not run.stage:
        return "Nothing stands out."
    text = f"Nothing stands out. Checked: {', '.join(checked(run))}."
    if run.lead.wall_s < _SHORT_RUN * limits.min_saving_s:
        text += f" But the run is too short to tell much: a finding has to save {duration(limits.min_saving_s)}."
    return text


def _verdict(run: RunData, data: Record, limits: Thresholds) -> Iterator[str]:
    if not data["findings"]:
        yield from paragraph(nothing_found(run, limits), "")
    for place, finding in enumerate(data["findings"], 1):
        on_rank = finding["rank"] is not None and f"ank {finding['rank']}" not in finding["evidence"]
        yield from paragraph(f"On rank {finding['rank']}: " * on_rank + finding["evidence"], f"{place}. ")
        yield from paragraph(f"{finding['advice']} {saving(finding, data['wall_s'])}", " " * len(f"{place}. "))


def verdict(run: RunData, limits: Thresholds) -> str:
    return "\n".join(_verdict(run, to_dict(run, limits), limits))


def _account(data: Record) -> Iterator[str]:
    yield "Where the time went"
    for phase, seconds in sorted(data["phases"].items(), key=lambda item: -item[1]):
        if seconds:
            share = seconds / data["wall_s"]
            yield f"  {phase:<14}{duration(seconds):>12}{share:>8.1%}  {bar(share, 60)}".rstrip()


def _steps(data: Record) -> Iterator[str]:
    loops = {loop: each for loop, each in data["steps"].items() if each["count"]}
    rows = [
        [
            f"  {loop}",
            f"{each['count']:,}",
            *map(duration, (each["median_s"], each["p99_s"])),
            *map(number, (each["steps_per_s"], each["samples_per_s"])),
            f"{each['warm_up_steps']} in {duration(each['warm_up_s'])}" if each["warm_up_steps"] else "-",
            f"{each['captured_steps']:,}" if each["captured_steps"] else "-",
        ]
        for loop, each in loops.items()
    ]
    if rows:
        yield from table(
            ["Steady steps", "count", "median", "p99", "steps/s", "samples/s", "warm-up", "captured"], rows
        )
    for loop, each in loops.items():
        if each["one_in"] > 1:
            yield f"  The {loop} figures come from a sample of 1 step in {each['one_in']}; counts and totals are exact."
        if not each["steady"] and each["median_s"] is not None:
            yield f"  No {loop} step was steady, so those figures include warm-up and captured steps."
    if system := data["system"]:
        used = f"  CPU {system['cpu_cores']:.1f} cores, memory up to {size(system['peak_rss_bytes'])}"
        if system["workers_peak_rss_bytes"]:
            used += f"; workers {system['workers_cpu_cores']:.1f} cores, up to {size(system['workers_peak_rss_bytes'])}"
        yield used


def _tree(run: RunData, extended: bool) -> list[str]:
    tree = account.Tree(run.lead)
    wall_ns = max(tree.total_ns[0], 1)
    shown = [total_ns >= FOLD_BELOW * wall_ns for total_ns in tree.total_ns]
    for index in reversed(range(1, len(shown))):
        action = tree.nodes[index].action
        standard = action.is_fetch or (action.hook in _ALWAYS_SHOWN and not action.is_users)
        shown[index] |= standard and tree.loop[index] not in ("sanity", "tune") and tree.total_ns[index] > 0
        shown[tree.nodes[index].parent] |= shown[index]
    rows = []

    def add(label: str, depth: int, calls: int, total_ns: int, self_ns: int, shape_ns: list[int] | None) -> None:
        label = " " * (2 + min(depth, _MOST_INDENT)) + label
        total, own, share = brief_duration(total_ns / 1e9), brief_duration(self_ns / 1e9), f"{self_ns / wall_ns:.1%}"
        mean = brief_duration(total_ns / 1e9 / calls) if calls and not label.lstrip().startswith("(") else "-"
        rest = [brief_duration(ns / 1e9) for ns in shape_ns] if shape_ns and calls else ["-"] * 3
        rows.append([label, number(calls), total, own, share, mean, *rest] if extended else [label, mean, total])

    def descend(parent: int, depth: int) -> None:
        children = sorted(tree.children[parent], key=lambda child: -tree.total_ns[child])
        for child in filter(shown.__getitem__, children):
            node = tree.nodes[child]
            add(node.action.short, depth, node.calls, tree.total_ns[child], node.self_ns, node.shape_ns)
            descend(child, depth + 1)
        folded = [child for child in children if not shown[child]]
        if (folded_ns := sum(tree.total_ns[child] for child in folded)) >= FOLD_BELOW / 10 * wall_ns:
            add(
                f"({len(folded)} more)",
                depth,
                sum(tree.nodes[child].calls for child in folded),
                folded_ns,
                folded_ns,
                None,
            )

    descend(0, 0)
    if tree.nodes[0].self_ns >= FOLD_BELOW * wall_ns:
        add("(outside any action)", 0, 1, tree.nodes[0].self_ns, tree.nodes[0].self_ns, None)
    if not extended:
        return table(["Actions", "mean", "total"], rows)
    return table(["Actions", "count", "total", "self", "self%", "mean", "median", "p99", "max"], rows, gap=1)


def _beside(data: Record) -> list[str]:
    rows = [
        [f"  {row['name']}", row["where"], number(row["count"]), duration(row["total_s"])]
        for row in sorted(data["actions"], key=lambda row: -row["total_s"])
        if row["where"] != "stage"
    ]
    more = [[f"  ({len(rows) - _MOST_BESIDE:,} more)"]] * (len(rows) > _MOST_BESIDE)
    return table(["Beside the account", "where", "count", "total"], rows[:_MOST_BESIDE] + more) if rows else []


def _notes(data: Record) -> Iterator[str]:
    notes = data["notes"]
    for note in notes[:_MOST_NOTES]:
        yield from paragraph(note, "Note: ")
    if len(notes) > _MOST_NOTES:
        yield f"Note: {plural(len(notes) - _MOST_NOTES, 'more note')} in report --json."
    if data["path"]:
        yield f"Run: {fit(data['path'], WIDTH - 5)}".rstrip()


def all_actions(run: RunData) -> str:
    """Every action by its full name, for the report file."""
    keys = ("total_s", "self_s", "mean_s", "median_s", "p99_s", "max_s")
    lines = [f"{'count':>12}{''.join(f'{key[:-2]:>13}' for key in keys)}  All actions"]
    for row in account.actions(run.lead):
        lines.append(f"{row['count']:>12}{''.join(f'{duration(row[key]):>13}' for key in keys)}  {clean(row['name'])}")
    return "\n".join(lines) + "\n"

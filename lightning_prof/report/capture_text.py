"""Captures' results as text."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis import captures
from lightning_prof.analysis.units import brief_duration, duration, number, plural, size
from lightning_prof.report.layout import clean, paragraph, table
from lightning_prof.store.run import Record, RunData

_MOST_SHOWN = 4
_SMALLEST_BRANCH = 0.02
_MOST_INDENT = 30


def render(run: RunData) -> list[str]:
    """The lead's captures in full, or another rank's if only that one has any."""
    listed = sum(len(part.state.get("captures", ())) for part in run.parts)
    found = captures.of_first_rank(run)
    shown = found[:1] + found[1:][1 - _MOST_SHOWN :]
    lines = [line for entry, result in shown for line in ("", *one(entry, result, run.world_size))][1:]
    if listed > len(shown):
        lines.append(f"{plural(listed - len(shown), 'more capture')}: report --json lists all.")
    return lines


def heading(entry: Record, world_size: int) -> str:
    last = entry["start"] + entry["steps"] - 1
    steps = f", {entry['loop']} steps {entry['start']}-{last}" if entry["steps"] else ""
    rank = f", rank {entry['rank']}" if world_size > 1 else ""
    return f"Capture: {entry['tool']}{steps}{rank}{', when steps turned slow' * (entry['when'] == 'slow')}"


def one(entry: Record, result: Record, world_size: int) -> Iterator[str]:
    yield heading(entry, world_size)
    if "operators" in result:
        yield from _torch(result)
    elif "by_action" in result:
        for action, text in result["by_action"].items():
            yield f"Profile stats for: {clean(action)}" + (f" rank: {entry['rank']}" if world_size > 1 else "")
            yield from map(clean, text.split("\n"))
            yield ""
    elif entry["tool"] == "python":
        yield from _functions(result)
    elif entry["tool"] == "sample":
        yield from _call_tree(result)
    else:
        yield from paragraph(result["text"])
    if entry["path"]:
        yield from paragraph(entry["path"], "  File: ")


def _torch(result: Record) -> Iterator[str]:
    limit = None if result["row_limit"] < 0 else result["row_limit"]
    device, memory, flops = result["has_device"], result["has_memory"], result["has_flops"]
    if "table" in result:
        yield from map(clean, result["table"].split("\n"))
    else:
        headings = ["  Operators", "Calls", "Self CPU", "CPU total", *["Self GPU", "GPU total"] * device]
        rows = []
        for row in result["operators"][:limit]:
            times = [row["self_cpu_s"], row["cpu_s"], *[row["self_device_s"], row["device_s"]] * device]
            extras = [size(row["self_device_bytes" if device else "self_cpu_bytes"])] * memory
            extras += [number(row["flops"] or None)] * flops
            rows.append([f"    {row['name']}", number(row["count"]), *map(brief_duration, times), *extras])
            rows += [[f"      {row['shapes']}"]] * (row["shapes"] not in ("", "[]"))
        yield from table([*headings, *["Self Mem"] * memory, *["FLOPs"] * flops], rows)
    keys = ["forward_s", "backward_s", *["forward_device_s", "backward_device_s"] * device]
    modules = sorted(result["modules"], key=lambda module: -sum(module[key] for key in keys[-2:]))
    rows = [
        [
            f"    {module['name']} ({module['type']})",
            number(module["calls"]),
            *(brief_duration(module[key]) for key in keys),
            *[size(module["bytes"])] * memory,
            *[number(module["flops"] or None)] * flops,
        ]
        for module in modules[:limit]
    ]
    if rows:
        headings = ["  Modules (self time)", "Calls", "Forward", "Backward", *["GPU forward", "GPU backward"] * device]
        yield from table([*headings, *["Allocated"] * memory, *["FLOPs"] * flops], rows)
        if result["backward_s"]:
            yield f"    {result['named_backward_s'] / result['backward_s']:.0%} of backward time is in a named module."
    rows = [
        [
            f"    {row['name']}",
            number(row["count"]),
            "-" if row["bytes"] is None else size(row["bytes"]),
            duration(row["total_s"]),
        ]
        for row in result["collectives"]
    ]
    if rows:
        yield from table(["  Collectives", "Calls", "Bytes", "Time"], rows)


def _part_heading(part: Record) -> str:
    first, last = part["steps"]
    steps = f"step {first}" if first == last else f"steps {first}-{last}"
    return f"  {part['label']} ({steps}): {duration(part['total_s'])}"


def _functions(result: Record) -> list[str]:
    def cells(row: Record) -> list[str]:
        return [
            f"    {row['name']}",
            number(row["calls"]),
            brief_duration(row["self_s"]),
            brief_duration(row["total_s"]),
        ]

    rows = []
    for part in result["parts"]:
        rows += [[_part_heading(part)], *map(cells, part["functions"])]
    rows += [["  ranges"]] * bool(result["ranges"]) + [cells(row) for row in result["ranges"]]
    return table([f"  Functions by {result['clock'].replace('_', '-')} time", "calls", "self", "total"], rows)


def call_tree(result: Record) -> Record:
    """A result's stacks as nested `{name, total_s, children}`."""
    root: Record = {"name": "all", "total_s": 0.0, "children": {}}
    for stack, seconds in result["stacks"]:
        node = root
        node["total_s"] += seconds
        for name in map(result["frames"].__getitem__, stack):
            node = node["children"].setdefault(name, {"name": name, "total_s": 0.0, "children": {}})
            node["total_s"] += seconds
    return root


def _call_tree(result: Record) -> list[str]:
    root, rows = call_tree(result), []

    def descend(node: Record, depth: int) -> None:
        for child in sorted(node["children"].values(), key=lambda child: -child["total_s"]):
            share = child["total_s"] / root["total_s"]
            if share >= _SMALLEST_BRANCH or child["name"].startswith("<record "):
                label = " " * min(depth, _MOST_INDENT) + child["name"]
                rows.append([label, brief_duration(child["total_s"]), f"{share:.0%}"])
                descend(child, depth + 1)

    for part in result["parts"]:
        rows.append([_part_heading(part)])
        descend(root["children"].get(part["label"], {"children": {}}), 4)
    return table(["  Call tree", "time", "share"], rows)

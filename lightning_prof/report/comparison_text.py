"""A comparison as text."""

from __future__ import annotations

from lightning_prof.analysis.units import duration
from lightning_prof.report.layout import WIDTH, clean, fit, paragraph, table
from lightning_prof.store.run import Record

_SHOWN = 0.005  # of a step


def signed(seconds: float) -> str:
    return f"{'-' if seconds < 0 else '+'}{duration(abs(seconds))}"


def headline(comparison: Record) -> str:
    figures, unit = comparison[comparison["decided_by"]], comparison["decided_by"].replace("_", " ")
    change = f"{figures['change']:+.1%} {unit} (95% interval {figures['low']:+.1%} to {figures['high']:+.1%})"
    if comparison["culprit"] is None:
        text = f"No clear difference: {change}."
    else:
        text = f"B is {comparison['verdict']}: {change}. The largest change is in {comparison['culprit']}."
    if comparison["fail_above"] is not None:
        where = "clearly past" if comparison["regression"] else "not clearly past"
        where = "within" if figures["high"] <= comparison["fail_above"] else where
        text += f" That is {where} the limit of +{comparison['fail_above'] * 100:g}%."
    return text


def tables(comparison: Record) -> list[tuple[list[str], list[list[str]]]]:
    """Headings and rows, for text and HTML alike."""
    totals = [
        [
            name.replace("_", " "),
            duration(row["a_s"]),
            duration(row["b_s"]),
            f"{row['change']:+.1%}",
            f"{row['low']:+.1%} to {row['high']:+.1%}",
        ]
        for name in ("per_step", "per_sample", "at_equal_speed")
        if (row := comparison[name])
    ]
    found = [(["Steady state", "A", "B", "change", "95% interval"], totals)]
    least_s = _SHOWN * max(comparison["per_step"]["a_s"], comparison["per_step"]["b_s"])
    for key in ("phases", "actions"):
        rows = [
            [
                row.get("label", row["name"]),
                duration(row["a_s"]),
                duration(row["b_s"]),
                signed(row["change_s"]),
                duration(row["error_s"]),
            ]
            for row in comparison[key]
            if max(row["a_s"], row["b_s"]) >= least_s
        ]
        found.append(([f"{key.capitalize()}, self time a step", "A", "B", "change", "give or take"], rows[:14]))
    rows = [[row["name"], *(clean(str(row[side]))[:28] for side in "ab")] for row in comparison["differences"]]
    found.append((["What differs", "A", "B"], rows))
    rows = [
        [f"{row['kind']}: {row['culprit']}", state]
        for state in ("gone", "new")
        for row in comparison[f"findings_{state}"]
    ]
    return [(headings, rows) for headings, rows in [*found, (["Findings", "in B"], rows)] if rows]


def render(comparison: Record) -> str:
    lines = paragraph(headline(comparison), "")
    for warning in comparison["warnings"]:
        lines += paragraph(warning, "Warning: ")
    for headings, rows in tables(comparison):
        lines += ["", *table(headings, [[f"  {row[0]}", *row[1:]] for row in rows])]
    return "\n".join(
        [*lines, "", *(f"{side.upper()}: {fit(comparison[side] or '', WIDTH - 3)}".rstrip() for side in "ab"), ""]
    )

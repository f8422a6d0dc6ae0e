"""Formats durations, sizes, counts and lists for display."""

from __future__ import annotations

from collections.abc import Sequence


def _three_digits(value: float) -> str:
    if value >= 99.95:
        return f"{value:.0f}"
    if value >= 9.995:
        return f"{value:.1f}"
    return f"{value:.2f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 3570:
        hours, minutes = divmod(round(seconds / 60), 60)
        return f"{hours} h {minutes:02d} min"
    if seconds >= 600:
        return f"{seconds / 60:.0f} min"
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{_three_digits(seconds / size)} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds > 0 else "0 s"


def brief_duration(seconds: float | None) -> str:
    """A duration in at most six characters, for tables."""
    return f"{_three_digits(seconds / 3600)}h" if seconds and seconds >= 3570 else duration(seconds).replace(" ", "")


def size(count_bytes: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count_bytes) >= factor:
            return f"{'-' if count_bytes < 0 else ''}{_three_digits(abs(count_bytes) / factor)} {unit}"
    return f"{count_bytes:.0f} B"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    for unit, factor in (("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if value >= factor:
            return f"{_three_digits(value / factor)}{unit}"
    return f"{value:,.0f}" if value >= 99.95 or value == int(value) else _three_digits(value)


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def listed(items: Sequence[object], max_items: int = 6) -> str:
    shown = ", ".join(map(str, items[:max_items]))
    return shown + (f" and {len(items) - max_items:,} more" if len(items) > max_items else "")

"""Plain text within 100 columns, in which users' names cannot act as terminal codes."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

WIDTH = 100
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_EIGHTHS = " ▏▎▍▌▋▊▉"


def clean(text: str) -> str:
    """Escape control characters, so that a name cannot act as a terminal code."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def _display_width(text: str) -> int:
    """The width of `text` in terminal columns."""
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def fit(text: str, width: int) -> str:
    """Pad or shorten `text` to exactly `width` columns.

    A long name loses its middle, since names differ at their ends.
    """
    whole = text = clean(text)
    keep = width - 1
    while _display_width(text) > width:
        text = f"{whole[: keep * 2 // 5]}…{whole[len(whole) - (keep - keep * 2 // 5) :]}"
        keep -= 1
    return text + " " * (width - _display_width(text))


def bar(share: float, width: int) -> str:
    full, rest = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    return ("█" * full + _EIGHTHS[rest]).ljust(width)[:width]


def paragraph(text: str, first: str = "  ", rest: str | None = None) -> list[str]:
    indent = " " * len(first) if rest is None else rest
    return textwrap.wrap(clean(text), WIDTH, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], gap: int = 2) -> list[str]:
    """Lay out a table. The first column holds names, and shrinks to fit. A row with one cell spans the whole line."""
    whole = [row for row in (headings, *rows) if len(row) > 1]
    widths = [max(len(row[column]) for row in whole) + gap for column in range(1, len(headings))]
    first = min(max(_display_width(clean(row[0])) for row in whole), WIDTH - sum(widths))
    return [
        (fit(row[0], first if len(row) > 1 else WIDTH) + "".join(map(str.rjust, row[1:], widths))).rstrip()
        for row in (headings, *rows)
    ]


def join_sections(sections: Iterable[Iterable[str]]) -> str:
    """Sections of lines as one text, with a blank line between those that are not empty."""
    return "\n\n".join("\n".join(lines) for lines in map(list, sections) if lines) + "\n"

"""Read a YAML or JSON file of settings. Nothing in a file is ever run, or used as a path."""

from __future__ import annotations

import decimal
import re
from collections.abc import Callable
from typing import Any, TypeVar

import yaml

from lightning_prof.capture import spec
from lightning_prof.capture.spec import CaptureError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 8
_BOOLEANS = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}
_NOTHING = ("", "~", "null", "none")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.ASCII)
# What people put into such a file that the parser refuses, and that its message would not name.
_HINTS = {
    r"^```": "is a Markdown fence; delete it",
    r"^\s*//": "is a // comment, which neither JSON nor YAML has; begin it with #",
    r"^ *\t *[^\s\"{}\[\]]|^ *\t\s*$": "is indented with a tab; YAML needs spaces",
    r"\xa0": "has a no-break space; type a plain one in its place",
}
T = TypeVar("T")


class AtLine(Exception):
    def __init__(self, marked: Any, problem: object) -> None:
        super().__init__(f"line {marked.start_mark.line + 1}: {problem}")


def read(data: bytes, source: str, build: Callable[[Any], T]) -> T | None:
    """What `build` makes of the top node; None for a blank file. An error has the file, the line and the cause."""
    if len(data) > MAX_BYTES:
        raise CaptureError(f"{source} is larger than the limit of {MAX_BYTES // 1024} KiB.")
    try:
        text = yaml.reader.Reader(data).buffer.rstrip("\0")
    except yaml.reader.ReaderError as error:
        cause = "a control character" if error.encoding == "unicode" else f"a byte that is not {error.encoding.upper()}"
        raise CaptureError(f"{source} has {cause}, at position {error.position}. Save it as UTF-8 text.") from None
    try:
        _check_shape(text)
        # This loader leaves each value as text, to be read by its field's type. The one in Python refuses JSON's tabs.
        root = yaml.compose(text, Loader=yaml.CBaseLoader)
        return None if root is None else build(root)
    except AtLine as error:
        problem = str(error)
    except yaml.MarkedYAMLError as error:
        line = min(error.problem_mark.line + 1, len(text.splitlines())) if error.problem_mark else 1
        problem = f"line {line}: not valid YAML or JSON: {error.problem}."
    raise CaptureError(f"{source}, {problem}{_hint(text)}")


def _hint(text: str) -> str:
    for number, line in enumerate(text.splitlines(), 1):
        for pattern, hint in _HINTS.items():
            if re.search(pattern, line):
                return f" Line {number} {hint}."
    return ""


def _check_shape(text: str) -> None:
    depth = 0
    for event in yaml.parse(text, Loader=yaml.CBaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise AtLine(event, f"nested deeper than the limit of {MAX_DEPTH} levels.")
        if (tag := getattr(event, "tag", None)) and not re.fullmatch(r"tag:yaml.org,2002:[a-z]+", tag):
            raise AtLine(event, f"the tag {tag!r:.80} is not allowed: the file holds plain data.")


def is_nothing(node: Any) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value.strip().lower() in _NOTHING


def entries_of(node: Any, known: Any, what: str) -> dict[str, Any]:
    """A mapping's values by their keys, without the empty ones."""
    if not isinstance(node, yaml.MappingNode):
        raise AtLine(node, f"expected lines of the form `name: value`, each a {what}.")
    entries = {}
    for key, value in node.value:
        name = re.sub(r"[- ]", "_", key.value.strip().lower()) if isinstance(key, yaml.ScalarNode) else "?"
        if name not in known:
            raise AtLine(key, spec.unknown(what, name, known))
        if name in entries:
            raise AtLine(key, f"{name} is given twice.")
        entries[name] = value
    return {name: value for name, value in entries.items() if not is_nothing(value)}


def value_of(name: str, node: Any, kind: Any) -> Any:
    if kind is list and isinstance(node, yaml.SequenceNode):
        return [value_of(name, item, int if name == "ranks" else str) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        raise AtLine(node, f"{name} must be a single value.")
    try:
        return from_text(name, node.value, kind)
    except CaptureError as error:
        raise AtLine(node, error) from None


def from_text(name: str, text: str, kind: Any) -> Any:
    """A field's or an option's value, from a file or from the command line."""
    text = text.strip().lower()
    if kind is list:
        return [from_text(name, item, int if name == "ranks" else str) for item in text.replace(",", " ").split()]
    if kind is bool:
        if text not in _BOOLEANS:
            raise CaptureError(f"{name} must be true or false; it is {text!r:.60}.")
        return _BOOLEANS[text]
    if kind not in (int, float):
        return text
    if len(text) > 40 or not _NUMBER.fullmatch(text) or (kind is int and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text)):
        raise CaptureError(f"{name} must be a plain number, with no unit or thousands separator; it is {text!r:.60}.")
    number = decimal.Decimal(text)
    if kind is int and number != number.to_integral_value():
        raise CaptureError(f"{name} must be a whole number; it is {text}.")
    return kind(number)

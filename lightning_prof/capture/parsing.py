"""Parse captures from a YAML or JSON file."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from lightning_prof.capture import plain_data, spec
from lightning_prof.capture.plain_data import AtLine, entries_of, is_nothing, value_of
from lightning_prof.capture.spec import Capture, CaptureError

MAX_CAPTURES = 100
_FIELDS: dict[str, Any] = {name: kind for name, (kind, _) in spec.NUMBERS.items()}
_FIELDS |= {"tool": str, "loop": str, "when": str, "stop_after": bool, "ranks": list, "options": dict}


def parse(data: bytes, source: str) -> list[Capture] | None:
    """The captures of a file, or None if it is blank. Raises CaptureError with the file, the line and the cause."""
    return plain_data.read(data, source, _captures)


def to_json(captures: Iterable[Capture]) -> bytes:
    """Serialize captures in a form that `parse` reads back. Their options must all be in `PLAIN_OPTIONS`."""
    return json.dumps({"captures": [dataclasses.asdict(capture) for capture in captures]}).encode()


def _captures(root: Any) -> list[Capture]:
    listed = root
    if not isinstance(root, yaml.SequenceNode) and not is_nothing(root):
        listed = entries_of(root, ["captures"], "key").get("captures")
    if listed is None:
        return []
    items = listed.value if isinstance(listed, yaml.SequenceNode) else [listed]
    if len(items) > MAX_CAPTURES:
        raise AtLine(listed, f"more than the limit of {MAX_CAPTURES} captures.")
    return [_capture(item) for item in items if not is_nothing(item)]


def _capture(node: Any) -> Capture:
    entries = entries_of(node, _FIELDS, "Capture field")
    if "tool" not in entries:
        raise AtLine(node, f"a capture needs a tool: {', '.join(spec.PLAIN_OPTIONS)}.")
    fields = {name: value_of(name, value, _FIELDS[name]) for name, value in entries.items() if name != "options"}
    if "options" in entries and (kinds := spec.PLAIN_OPTIONS.get(fields["tool"])) is not None:
        options = entries_of(entries["options"], kinds, f"option of the {fields['tool']} tool")
        fields["options"] = {name: value_of(name, value, kinds[name]) for name, value in options.items()}
    try:
        return Capture(**fields)
    except CaptureError as error:
        for name, value in entries.items():  # the line of the field that the message begins with
            if re.match(rf"(Unknown (value of )?|Each of )?{name}\b", str(error)):
                raise AtLine(value, error) from None
        raise AtLine(node, error) from None

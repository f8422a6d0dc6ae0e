"""The three forms that a setting can take in a host: an argument, a statement, or an instruction in words."""

from __future__ import annotations

import json
from typing import NamedTuple

from lightning_prof.remedies.records import Value


class Expression(str):
    """A value that is Python code, and so is written without quotes."""


class Argument(NamedTuple):
    owner: str  # the class or function that takes it
    name: str
    value: Value
    present: Value | None = None

    def __str__(self) -> str:
        return f"{self.name}={literal(self.value)}"


class Statement(NamedTuple):
    code: str
    where: str  # completes "Write <code>"
    name: str  # the function, attribute or argument that it sets
    value: Value


class Instruction(NamedTuple):
    """What to do, in words, where the host has no such setting."""

    clause: str  # an imperative, without a capital or a full stop


Spelling = Argument | Statement | Instruction


def literal(value: Value) -> str:
    return json.dumps(value) if type(value) is str else str(value)

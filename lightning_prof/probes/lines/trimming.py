"""Cut a raw stack down to the user's lines and what they call."""

from __future__ import annotations

import enum
import linecache
import re
from types import CodeType
from typing import Any, NamedTuple

from lightning_prof.probes.lines import bytecode, frames, source_lines
from lightning_prof.probes.lines.snapshot import Snapshot, frames_in
from lightning_prof.store.state import PLAIN_PYTHON, Call

_MOST_REMEMBERED = 5000
_MOST_CALLS = 32
_OUTER_LIBRARY_CALLS = 8  # of an unbroken run of them; the first say what was asked for, and the last what was done
_INNER_LIBRARY_CALLS = 2
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_WRAPPERS = re.compile(
    r"_(wrapped_)?call_impl|_?wrap(ped|per)(_\w+)?|decorate_context|inner|_use_grad|__next__|_next_data"
)
_CLASS = re.compile(r"class (\w+)")


class _Kind(enum.Enum):
    OWN = enum.auto()
    LIBRARY = enum.auto()
    FRAMEWORK = enum.auto()  # it calls the user's hooks, and the phase says all that its frames would
    START = enum.auto()  # the Trainer's: the lines that led there say nothing
    WORKER = enum.auto()  # its loop. A forked one still has its parent's frames below that
    PLUMBING = enum.auto()


class _Seen(NamedTuple):
    kind: _Kind
    call: Call
    code: CodeType  # kept, so that no other gets its id
    instruction: bytecode.Instruction | None = None  # for the user's frames


class Trimmed(NamedTuple):
    calls: tuple[Call, ...]  # outermost first
    looping: list[CodeType]  # the user's functions that were inside a loop


class Trimmer:
    def __init__(self, own_packages: frozenset[str]) -> None:
        """`own_packages` are installed, and are the job itself."""
        self._own_packages = own_packages
        self._seen: dict[tuple[int, int], _Seen] = {}

    def trim(self, stack: Snapshot) -> Trimmed:
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        known = self._seen.get
        seen = [known((id(code), at)) or self._learn(code, at, names) for code, at, names in frames_in(stack)]
        kinds = [each.kind for each in seen]
        if _Kind.WORKER in kinds:
            del seen[: len(kinds) - kinds[::-1].index(_Kind.WORKER)]
        elif _Kind.START in kinds:
            del seen[: kinds.index(_Kind.START)]
        elif _Kind.OWN in kinds:
            del seen[: kinds.index(_Kind.OWN)]
        while seen and seen[-1].kind is _Kind.PLUMBING and seen[-1].call.module.startswith("lightning_prof."):
            seen.pop()
        last = _without_fresh_frame(seen)
        calls = _calls(seen)
        if last is not None:
            calls.append(last)
        if len(calls) > _MOST_CALLS:
            del calls[_MOST_CALLS // 2 : -_MOST_CALLS // 2]
        return Trimmed(tuple(calls), [each.code for each in seen if each.instruction and each.instruction.in_loop])

    def _learn(self, code: CodeType, offset: int, names: dict[str, Any]) -> _Seen:
        module = str(names.get("__name__"))
        kind = self._kind(code, module)
        if kind is _Kind.OWN:
            at = bytecode.describe(code, offset, names)
            seen = _Seen(kind, own_call(code, at.line, module), code, at)
        else:
            seen = _Seen(kind, Call(module, _qualified_name(code) if kind is not _Kind.PLUMBING else ""), code)
        self._seen[id(code), offset] = seen
        return seen

    def _kind(self, code: CodeType, module: str) -> _Kind:
        if frames.is_own(code.co_filename, module, self._own_packages):
            return _Kind.OWN
        if module.endswith(("lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")):
            return _Kind.START
        if code.co_name == "_worker_loop" and module.startswith("torch."):
            return _Kind.WORKER
        is_ours = module.startswith("lightning_prof.")
        if is_ours or module == "contextlib" or code.co_name in _COMPREHENSIONS or _WRAPPERS.fullmatch(code.co_name):
            return _Kind.PLUMBING
        if module.partition(".")[0] not in frames.LIGHTNING:
            return _Kind.LIBRARY
        return _Kind.PLUMBING if code.co_name == "__iter__" else _Kind.FRAMEWORK  # it wraps the user's sampler


def _without_fresh_frame(seen: list[_Seen]) -> Call | None:
    """What the innermost frame calls, if it is the user's. One that has only just begun has had none of the time."""
    if not seen or (at := seen[-1].instruction) is None:
        return None
    if at.begins_function:
        seen.pop()
        return PLAIN_PYTHON if seen and seen[-1].instruction else None
    return at.callee


def _calls(seen: list[_Seen]) -> list[Call]:
    calls: list[Call] = []
    library: list[Call] = []  # since the last of the user's frames
    asked_of_framework = 0
    for each in seen:
        if each.kind is _Kind.OWN:
            call = each.call
            if each.code.co_name in _COMPREHENSIONS and calls and calls[-1].file == call.file:
                call = call._replace(function=calls[-1].function)
            calls += _shortened(library)
            library = []
            asked_of_framework = 0
            if call not in calls[-1:]:
                calls.append(call)
        elif each.kind is _Kind.LIBRARY:
            if each.call not in library:  # a recursion, such as deepcopy's, stands once
                library.append(each.call)
        elif each.kind is not _Kind.PLUMBING:
            if calls and not library:  # the user called it, as with `self.log`
                library.append(each.call)
                asked_of_framework = 1
            del library[asked_of_framework:]
    return calls + _shortened(library)


def _shortened(library: list[Call]) -> list[Call]:
    return library[:_OUTER_LIBRARY_CALLS] + library[_OUTER_LIBRARY_CALLS:][-_INNER_LIBRARY_CALLS:]


def own_call(code: CodeType, line: int, module: str) -> Call:
    source = source_lines.text_of(code, line)
    decodes_small = any(name == "draft" or name.startswith("IMREAD_REDUCED") for name in code.co_names)
    return Call(module, _qualified_name(code), code.co_filename, line, source, decodes_small)


def _qualified_name(code: CodeType) -> str:
    name: str | None = getattr(code, "co_qualname", None)
    if name is not None:
        return name.rpartition("<locals>.")[2]
    # Python 3.10 keeps no class with the code.
    above = linecache.getlines(code.co_filename)[: code.co_firstlineno]
    for text in reversed(above[:-1]):
        if text.lstrip().startswith(("class ", "def ")) and _indent(text) < _indent(above[-1]):
            match = _CLASS.match(text.lstrip())
            return f"{match[1]}.{code.co_name}" if match else code.co_name
    return code.co_name


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())

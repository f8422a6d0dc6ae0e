"""Search the user's source for what a short look cannot show, such as a dataset that is changed in the tenth epoch.

The search goes by names, and errs towards finding too much.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_prof.probes.dependence.dataset_state import DatasetState
from lightning_prof.probes.lines.frames import Frame, is_library
from lightning_prof.probes.memory.attributes import own_attributes

_MOST_CHARACTERS = 1_000_000  # parsing them takes half a second
_SETS_UP = re.compile(r"__(post_)?init__|__setstate__|setup|prepare_data|\w+_dataloader|load_state_dict")
_FETCHES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_BETWEEN_PASSES = re.compile(r".*epoch.*|on_(validation|train|fit)_(start|end)", re.IGNORECASE)
_MUTATES = re.compile(r"append|extend|insert|remove|pop|clear|update|sort|reverse|add|fill|[a-z]\w*[a-z]_")
_PER_BATCH = ("training_step", "on_train_batch_start", "on_train_batch_end")
_LOADER = re.compile(r"loader|(^|_)dl($|_)", re.IGNORECASE)
_SHOWS = re.compile(r"print|info|debug|warning|tqdm|trange|log|log_dict")
_EVALUATES = re.compile(r"(^|_)(test|val|eval)")
_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Found(NamedTuple):
    file: str
    line: int
    is_between_passes: bool = False


class _Place(NamedTuple):
    """A node of a syntax tree, with the nodes around it, outermost first."""

    file: str
    names: dict[str, Any]  # its module's globals
    node: Any
    around: tuple[Any, ...]

    def innermost(self, *kinds: type) -> Any:
        return next((each for each in reversed(self.around) if isinstance(each, kinds)), None)

    def name_of(self, *kinds: type) -> str:
        return str(getattr(self.innermost(*kinds), "name", ""))

    @property
    def loops(self) -> list[Any]:
        """Those of its own function."""
        function = self.innermost(*_FUNCTIONS)
        start = 0 if function is None else self.around.index(function)
        return [each for each in self.around[start:] if isinstance(each, _LOOPS)]


class UsersSource:
    def __init__(self, stack: Sequence[Frame]) -> None:
        """`stack` is the training thread's, in a step."""
        self._stack = stack
        self._places: list[_Place] = []
        modules = [own_attributes(each) for each in list(sys.modules.values())]
        files = {file: names for names in modules if isinstance(file := names.get("__file__"), str)}
        running = {frame.file for frame in stack}
        own = [file for file in files if file.endswith(".py") and not is_library(file)]
        texts = {file: "".join(linecache.getlines(file)) for file in sorted(own, key=lambda each: each not in running)}
        # A notebook's cell, or a job that is installed, is not read. Nor is all of a very large project.
        self.is_whole = bool(running & texts.keys()) and sum(map(len, texts.values())) <= _MOST_CHARACTERS
        try:
            for file, text in texts.items() if self.is_whole else ():
                self._collect(file, files[file], ast.parse(text, file), ())
        except (SyntaxError, ValueError, RecursionError):  # someone is editing it
            self.is_whole = False

    def _collect(self, file: str, names: dict[str, Any], node: ast.AST, around: tuple[Any, ...]) -> None:
        if isinstance(node, (ast.Call, ast.Name, ast.Attribute, ast.Subscript, ast.AugAssign)):
            self._places.append(_Place(file, names, node, around))
        around += (node,)
        for child in ast.iter_child_nodes(node):
            self._collect(file, names, child, around)

    def changes_to(self, state: DatasetState) -> list[Found]:
        """The lines that may change a dataset from outside while training runs."""
        classes = {each.__name__ for kind in state.classes for each in kind.__mro__}
        inside = [place for place in self._places if place.name_of(ast.ClassDef) in classes]
        read = {
            place.node.id
            for place in inside
            if isinstance(place.node, ast.Name) and not _is_local(place.node.id, place.innermost(*_FUNCTIONS))
        }
        methods = {name for kind in state.classes for name in dir(kind) if name.startswith("set_")}
        methods |= {place.name_of(*_FUNCTIONS) for place in inside if "self" in _chain(_changed(place.node))[:1]}
        methods = {name for name in methods if name not in _FETCHES and not _SETS_UP.fullmatch(name)}
        return [
            Found(place.file, place.node.lineno, _is_between_passes(place))
            for place in self._places
            if place.name_of(ast.ClassDef) not in classes
            and _changes(place, state, read, methods)
            and self._may_run_in_training(place)
        ]

    def uses_of_batch_count(self) -> list[Found]:
        """The lines that would do something else if each update were made of another number of batches."""
        return [
            Found(place.file, place.node.lineno)
            for place in self._places
            if _counts_batches(place) and not any(map(_only_shows, place.around))
        ]

    def summed_losses(self) -> list[Found]:
        """The lines that add a loss up over the batch, and do not divide it."""
        return [
            Found(place.file, place.node.lineno)
            for place in self._places
            if _sums_a_loss(place)
            and not _EVALUATES.search(place.name_of(*_FUNCTIONS))
            and not any(isinstance(getattr(each, "op", None), ast.Div) for each in place.around)
        ]

    def _may_run_in_training(self, place: _Place) -> bool:
        function = place.innermost(*_FUNCTIONS)
        name = "<module>" if function is None else function.name
        lines = [frame.line for frame in self._stack if (frame.file, frame.function) == (place.file, name)]
        if function is None or lines:  # it is running already, and comes by again only in a loop around the training
            return any(loop.lineno <= line <= loop.end_lineno for loop in place.loops for line in lines)
        made = {
            target.id
            for each in ast.walk(function)
            if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call)
            for target in ast.walk(each)
            if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
        }
        root = _chain(_changed(place.node) or getattr(place.node, "func", None))[:1]
        is_being_built = bool(made.intersection(root)) and not name.startswith("on_")
        return not _SETS_UP.fullmatch(name) and not is_being_built


def _chain(node: ast.AST | None) -> list[str]:
    """The names in `a.b[0].c`."""
    if isinstance(node, ast.Attribute):
        return [*(_chain(node.value) or [""]), node.attr]
    if isinstance(node, ast.Subscript):
        return _chain(node.value)
    return [node.id] if isinstance(node, ast.Name) else []


def _changed(node: Any) -> ast.AST | None:
    """What this node assigns to, or changes in place."""
    if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
        return node  # type: ignore[no-any-return]
    if not isinstance(node, ast.Call):
        return None
    called = (_chain(node.func) or [""])[-1]
    if called == "shuffle" and node.args:
        return node.args[0]
    if called == "setattr" and node.args[1:] and isinstance(node.args[1], ast.Constant):
        return ast.Attribute(node.args[0], str(node.args[1].value))
    return node.func.value if isinstance(node.func, ast.Attribute) and _MUTATES.fullmatch(called) else None


def _changes(place: _Place, state: DatasetState, read: set[str], methods: set[str]) -> bool:
    """`read` has the names that the datasets' own code reads, and `methods` those of its that change them."""
    node = place.node
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in methods:
        return True
    root, *attributes = _chain(_changed(node)) or [""]
    value = place.names.get(root, sys)  # a module's functions change no dataset
    is_shared = root in read or (id(value) in state.ids and not isinstance(node, ast.Name))
    if is_shared and type(value) is not type(sys) and not _is_local(root, place.innermost(*_FUNCTIONS)):
        return True
    return bool(state.names.intersection(attributes[1:] if root == "self" else attributes))


def _is_local(name: str, function: Any) -> bool:
    nodes = [] if function is None else list(ast.walk(function))
    if any(isinstance(each, ast.Global) and name in each.names for each in nodes):
        return False
    assigned = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return name in assigned or any(isinstance(each, ast.arg) and each.arg == name for each in nodes)


def _is_between_passes(place: _Place) -> bool:
    if not place.loops:
        return bool(_BETWEEN_PASSES.fullmatch(place.name_of(*_FUNCTIONS)))
    loop = place.loops[-1]
    holds_a_pass = any(isinstance(each, ast.For) for statement in loop.body for each in ast.walk(statement))
    return holds_a_pass or "epoch" in "".join(_chain(getattr(loop, "target", None))).lower()


def _counts_batches(place: _Place) -> bool:
    node = place.node
    function = place.innermost(*_FUNCTIONS)
    if isinstance(node, ast.Call) and _chain(node.func) == ["len"] and node.args:
        measured = node.args[0].func if isinstance(node.args[0], ast.Call) else node.args[0]
        names = _chain(measured) or [""]
        return bool(_LOADER.search(names[-1])) or issubclass(type(place.names.get(".".join(names))), DataLoader)
    if isinstance(node, ast.Attribute) and node.attr == "num_training_batches":
        return True
    if function is None or function.name not in _PER_BATCH:
        return False
    if isinstance(node, ast.Name):
        arguments = [each.arg for each in function.args.args]
        return node.id == "batch_idx" or (len(arguments) > 2 and node.id == arguments[-1])
    if isinstance(node, ast.AugAssign):
        return isinstance(node.value, ast.Constant) and isinstance(node.target, ast.Attribute)
    # Such as a moving average of the weights, which is then taken more or less often.
    is_an_update = isinstance(node, ast.Call) and re.search(r"(_|step|update\w*)$", "".join(_chain(node.func)[-1:]))
    return bool(is_an_update) and function.name != "training_step"


def _sums_a_loss(place: _Place) -> bool:
    node = place.node
    if not isinstance(node, ast.Call):
        return False
    if any(each.arg == "reduction" and getattr(each.value, "value", None) == "sum" for each in node.keywords):
        return True
    called = _chain(node.func)
    if called[1:][-1:] != ["sum"] or node.keywords or len(node.args) > (called == ["torch", "sum"]):
        return False
    user = next(each for each in reversed(place.around) if not isinstance(each, (ast.BinOp, ast.UnaryOp)))
    if isinstance(user, ast.Return):
        return bool(re.search("loss|training_step", place.name_of(*_FUNCTIONS)))
    targets = user.targets if isinstance(user, ast.Assign) else [user]
    return any(re.search("loss$|^backward$", "".join(_chain(each)[-1:])) for each in targets)


def _only_shows(node: Any) -> bool:
    if isinstance(node, ast.If):
        return all(_only_shows(getattr(each, "value", each)) for each in (*node.body, *node.orelse))
    if isinstance(node, ast.Call):
        return bool(_SHOWS.fullmatch("".join(_chain(node.func)[-1:])))
    return isinstance(node, ast.JoinedStr)

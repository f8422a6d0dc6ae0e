import dis
import json
import time

import numpy as np
import pytest
import torch

from lightning_prof.probes.lines import bytecode
from lightning_prof.store.state import Call


def compiled(body):
    names = {"time": time, "np": np, "torch": torch, "json": json}
    exec(compile(f"def function(x, rows):\n    {body}\n", "job.py", "exec"), names)
    return names["function"]


def last_call(body):
    function = compiled(body)
    calls = [each for each in dis.get_instructions(function) if each.opname.startswith("CALL")]
    return bytecode.describe(function.__code__, calls[-1].offset, function.__globals__)


@pytest.mark.parametrize(
    ("body", "callee"),
    [
        ("time.sleep(0.1)", Call("time", "sleep")),
        ("sorted(rows, key=abs)", Call("builtins", "sorted")),
        ("np.linalg.det(np.eye(3) + x[1:2].T)", Call("numpy.linalg", "det")),
        ("torch.cat([x, x], dim=0)", Call("torch", "cat")),
        ("torch.cat(*rows, **x)", Call("torch", "cat")),
        ("x.sum().item()", Call("", "item")),
        ("rows[0](x)", None),
    ],
)
def test_a_c_function_is_named_from_the_bytecode_of_its_call(body, callee):
    assert last_call(body)[:3] == (2, False, callee)


def test_naming_runs_no_code_of_the_users():
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(name)

    function = compiled("untouchable.inner.call()")
    (call,) = [each for each in dis.get_instructions(function) if each.opname.startswith("CALL")]
    assert bytecode.describe(function.__code__, call.offset, {"untouchable": Untouchable()}).callee == Call("", "call")


@pytest.mark.parametrize(
    ("body", "in_loop"),
    [("for row in rows: abs(row)", True), ("while x: abs(x)", True), ("abs(x)", False)],
)
def test_an_instruction_knows_whether_it_is_in_a_loop(body, in_loop):
    assert last_call(body).in_loop == in_loop


@pytest.mark.parametrize(
    ("statement", "carried"),
    [
        ("x = row(x)", True),
        ("x = x + row(x)", True),
        ("x.state = row(x.state)", True),
        ("x += row.sum()", False),
        ("x = x + row.sum()", False),
        ("y = row * 2; x.append(y)", False),
    ],
)
def test_a_loop_carried_dependency_is_found_and_a_running_sum_is_none(statement, carried):
    code = compiled(f"for row in rows:\n        {statement}").__code__
    assert bytecode.has_carried_dependency(bytecode.loop_at(code, 3)) == carried


def test_a_loop_that_begins_in_the_middle_of_its_line_is_found():
    code = compiled("for row in rows: abs(row)").__code__
    assert "FOR_ITER" in [each.opname for each in bytecode.loop_at(code, 2)]

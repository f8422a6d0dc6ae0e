import linecache
import runpy
from pathlib import Path

import pytest

from lightning_prof.probes.lines.source_lines import text_of

AS_LOADED = """\
def load(path):
    return open(path).read()

def step(batch):
    return batch * 2
"""


def texts_after(edited):
    file = Path("job.py").absolute()
    file.write_text(AS_LOADED)
    names = runpy.run_path(str(file))
    file.write_text(edited)
    linecache.checkcache()  # as any printed traceback does
    return [text_of(names["load"].__code__, 2), text_of(names["step"].__code__, 5)]


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        (AS_LOADED, ["return open(path).read()", "return batch * 2"]),
        (AS_LOADED.replace("* 2", "* 3"), ["return open(path).read()", ""]),
        (AS_LOADED.replace("(batch):", "(batch):\n    # twice"), ["return open(path).read()", ""]),
        ("import os\n" + AS_LOADED, ["", ""]),
        (AS_LOADED + "def half_written(", ["", ""]),
        ("", ["", ""]),
    ],
)
def test_a_line_of_an_edited_file_has_its_own_text_or_none(edited, expected):
    assert texts_after(edited) == expected

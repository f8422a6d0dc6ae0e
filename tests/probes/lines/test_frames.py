import pytest
from toys import ROOT

from lightning_prof.probes.lines.frames import is_library


@pytest.mark.parametrize(
    ("file", "expected"),
    [("lightning_prof/native.py", True), ("lightning_prof/stage/stage.py", True), ("examples/train.py", False)],
)
def test_all_of_the_profiler_is_a_library_even_in_a_checkout(file, expected):
    assert is_library(str(ROOT / file)) == expected

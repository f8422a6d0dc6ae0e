import sys

import pytest
import torch

from lightning_prof.probes.lines.line_counter import LineCounter, graph_nodes_so_far


def by_line(counter, function):
    """The counted lines, by their distance from the function's `def`."""
    return {each.line - function.__code__.co_firstlineno: each for each in counter.result("train", 0)}


def test_counting_tells_a_models_own_modules_from_one_that_is_called_for_each_row():
    layers = [torch.nn.Linear(2, 2) for _ in range(20)]
    rows = torch.ones(20, 2)

    def step():
        for layer in layers:
            layer(rows)
        for row in rows:
            layers[0](row)

    counter = LineCounter([step.__code__])
    counter.start()
    step()
    counter.stop()
    found = by_line(counter, step)
    assert [(found[line].runs, found[line].modules, found[line].module_calls) for line in (2, 4)] == [
        (20, 20, 20),
        (20, 1, 20),
    ]


def test_torch_still_numbers_its_graph_nodes():
    before = graph_nodes_so_far()
    (torch.ones(1, requires_grad=True) * 2).sum()
    assert graph_nodes_so_far() - before == 2


def test_lines_are_counted_while_greenlets_switch():
    gevent = pytest.importorskip("gevent")

    def work(iterations):
        for _ in range(iterations):
            gevent.sleep(0)

    earlier = gevent.spawn(work, 50)
    gevent.sleep(0)
    for _ in range(2):  # each time one greenlet begins before the count, and one goes on after it
        counter = LineCounter([work.__code__])
        counter.start()
        later = gevent.spawn(work, 50)
        gevent.joinall([gevent.spawn(work, 10), gevent.spawn(work, 10)], raise_error=True)
        counter.stop()
    gevent.joinall([earlier, later], raise_error=True)
    assert sys.gettrace() is None
    assert by_line(counter, work)[2].entries == 3
    assert by_line(counter, work)[2].runs >= 20  # two ran from start to end; gevent decides how far the third got

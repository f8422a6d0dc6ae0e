import threading

import torch

from lightning_prof.probes.lines.hiding import hidden_thread


def test_a_wait_that_spans_two_traces_is_in_neither():
    """torch 2.6 raises at the end of the second, if its profiling hook sees the wait end."""
    begin = threading.Event()
    waits = threading.Event()
    end = threading.Event()
    has_waited = threading.Event()

    def background_task():
        end.wait()

    def work():
        begin.wait()
        waits.set()
        background_task()
        has_waited.set()

    thread = hidden_thread("test", work)
    thread.start()
    with torch.profiler.profile(with_stack=True) as first:
        begin.set()
        waits.wait()
        thread.join(0.05)
    with torch.profiler.profile(with_stack=True) as second:
        end.set()
        thread.join()
        torch.ones(1)
    names = [event.name() for event in first.profiler.kineto_results.events()]
    assert has_waited.is_set()
    assert not [name for name in names if "background_task" in name]
    assert "aten::ones" in {event.name for event in second.events()}

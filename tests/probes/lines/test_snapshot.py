import gc
import sys
import threading
import weakref

from lightning_prof.probes.lines import snapshot


def test_a_garbage_collector_that_is_disabled_stays_disabled():
    gc.disable()
    try:
        assert snapshot.take(threading.get_ident())
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_snapshot_keeps_no_local_alive():
    def step():
        local = threading.Event()
        return weakref.ref(local), snapshot.take(threading.get_ident())

    reference, stack = step()
    assert "step" in [code.co_name for code, _, _ in snapshot.frames_in(stack)]
    assert reference() is None


def test_no_python_function_is_called_while_the_stack_is_read():
    """Another thread could take the GIL there."""
    events = []
    thread = threading.get_ident()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        snapshot.take(thread, snapshot.deferred(events.clear))
    finally:
        sys.setprofile(before)
    assert events[0] == ("return", snapshot.__file__, "_read")

"""A process has room for one torch profiler: a second one crashes it. These keep ours out of the user's way."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.profiler import profile as Session

from lightning_prof.capture.tool import Unavailable


def refuse_second_profiler() -> None:
    # One that is warming up has claimed the backend and shows no flag, so only its object gives it away.
    claimed = (
        type(each) is Session and getattr(each, "entered", False) and getattr(each, "kineto_results", 0) is None
        for each in gc.get_referrers(Session)
    )
    if torch._C._autograd._profiler_enabled() or any(claimed):
        raise Unavailable("another torch profiler is running, and a second one would crash the process.")


def before_any_other(give_way: Callable[[], None]) -> Callable[[], None]:
    """Call `give_way` when another torch profiler is about to start. Returns the function that undoes this."""
    prepare = Session._prepare_trace

    def prepare_after_us(session: Any, *args: Any, **kwargs: Any) -> Any:
        give_way()
        return prepare(session, *args, **kwargs)

    Session._prepare_trace = prepare_after_us  # type: ignore[method-assign,assignment]
    return lambda: setattr(Session, "_prepare_trace", prepare)

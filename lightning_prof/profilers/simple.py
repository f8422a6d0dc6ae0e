"""`SimpleProfiler`: the account and the findings, with no capture of its own."""

import collections
from pathlib import Path

from lightning_prof.actions import parse
from lightning_prof.capture.spec import Capture
from lightning_prof.profilers.base import HANG_AFTER_S, Profiler
from lightning_prof.recording.durations import KEPT_PER_ACTION
from lightning_prof.report import text
from lightning_prof.run import Run


class SimpleProfiler(Profiler):
    """Drop-in for Lightning's class.

    Args:
        extended: False shows only the mean and the total of each action. For the rest, see `Profiler`.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        extended: bool = True,
        *,
        captures: list[Capture] | None = None,
        config: str | Path | None = None,
        hang_after_s: float | None = HANG_AFTER_S,
        save: bool = True,
    ) -> None:
        super().__init__(dirpath, filename, captures=captures, config=config, hang_after_s=hang_after_s, save=save)
        self.extended = extended

    @property
    def recorded_durations(self) -> dict[str, list[float]]:
        """Each action's durations in seconds, in the current or last stage: the first 65,536 of them."""
        durations: dict[str, list[float]] = collections.defaultdict(list)
        outside = self._outside.session
        for session in [outside] if self._current is None else [outside, self._current.session]:
            with session.recorder.lock:
                session.recorder.fold()
                ledger = session.recorder.ledger
                for slot, (name, count, *_) in enumerate(ledger.snapshot(0)["actions"]):
                    kept = ledger.durations.kept_s(slot)
                    if count > len(kept):
                        session.faults.warn(
                            f"recorded_durations holds only the first {KEPT_PER_ACTION:,} durations of an action, "
                            f"and {name} ran {count:,} times. The counts and totals in profiler.run are exact.",
                            "recorded_durations",
                        )
                    if session is outside and self._current is not None:
                        kept = kept[self._outside.reported_count(name) if parse(name).is_users else -1 :]
                    if kept:
                        durations[name] += kept
        return durations

    @property
    def current_actions(self) -> dict[str, float]:
        """The actions that are open now, each with the `time.perf_counter()` of its start."""
        return {name: start_ns / 1e9 for name, start_ns in self._session.recorder.open_since().items()}

    def _render(self, run: Run) -> str:
        return text.render(run, run.thresholds, extended=self.extended)

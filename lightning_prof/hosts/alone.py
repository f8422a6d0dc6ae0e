"""The host for a profiler that is used without a framework, through `setup`, `profile` and `describe`."""

from __future__ import annotations

from lightning_prof.hosts.host import EndStage, Host
from lightning_prof.stage import agreement
from lightning_prof.stage.placement import Ranks
from lightning_prof.stage.stage import Stage


class StandaloneHost(Host):
    """A host without a training job. Misuse raises, as with Lightning's profilers, since no job depends on it."""

    is_training = False

    def __init__(self, local_rank: int | None = None) -> None:
        self._local_rank = local_rank

    def ranks(self) -> Ranks:
        return super().ranks() if agreement.has_store() else Ranks(self._local_rank or 0, 1)

    def attach(self, stage: Stage, end_stage: EndStage) -> None:
        """There is no framework to hook into."""

    def is_last_report(self) -> bool:
        return True

"""The arguments of DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lightning_prof.analysis.ranks import communication
from lightning_prof.probes.model.probe import ddp_buffers_argument
from lightning_prof.trials.changes.change import Account, SettingChange, as_arguments
from lightning_prof.trials.options import Options
from lightning_prof.trials.records import Proposal

_USUAL_BUCKET_MB = 25
_LARGE_BUCKET_MB = 200
_SOMETIMES_UNUSED = "If a parameter goes unused in some later step, DDP then ends the fit with an error."
_OWN_BUFFERS = "Each rank then keeps its own batch-norm statistics, and checkpoints have rank 0's."


class DataParallel(SettingChange):
    names = ("find_unused_parameters", "gradient_as_bucket_view", "broadcast_buffers", "bucket_cap_mb")

    def propose(self, account: Account) -> Iterator[Proposal]:
        ddp = self.controls.ddp
        if ddp is None:
            return
        talking = account.share(communication.all_s(account.job))
        if ddp.find_unused_parameters and not account.model.without_gradient:
            yield Proposal(Options(find_unused_parameters=False), "none", max(0.1, talking / 2), _SOMETIMES_UNUSED)
        if not ddp.gradient_as_bucket_view:
            yield Proposal(Options(gradient_as_bucket_view=True), "none", talking / 5)
        if getattr(ddp, ddp_buffers_argument()) and any(True for _ in self.controls.model.buffers()):
            yield Proposal(Options(broadcast_buffers=False), "numerics", talking / 4, _OWN_BUFFERS)
        gradient_mb = 4 * account.model.trained / 2**20
        if gradient_mb > 2 * _USUAL_BUCKET_MB and ddp.bucket_bytes_cap == _USUAL_BUCKET_MB * 2**20:
            yield Proposal(Options(bucket_cap_mb=_LARGE_BUCKET_MB), "rounding", talking / 6)

    def at_start(self) -> None:
        self.controls.set_ddp(self._arguments())

    def lines(self) -> list[str]:
        return [f"Trainer(..., strategy=DDPStrategy(..., {as_arguments(self._arguments())}))"]

    def _arguments(self) -> dict[str, Any]:
        """A file of settings has one name for all versions of torch."""
        return {
            ddp_buffers_argument() if name == "broadcast_buffers" else name: value for name, value in self.given.items()
        }

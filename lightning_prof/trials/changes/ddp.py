"""The arguments of DistributedDataParallel."""

from __future__ import annotations

from lightning_prof.probes.model.probe import ddp_buffers_argument
from lightning_prof.remedies.ddp import USUAL_BUCKET_MB
from lightning_prof.trials.changes.change import SettingChange
from lightning_prof.trials.options import Options


class DataParallel(SettingChange):
    names = ("find_unused_parameters", "gradient_as_bucket_view", "broadcast_buffers", "bucket_cap_mb")

    def can_try(self, options: Options) -> bool:
        wrapper = self.target.ddp
        if wrapper is None:
            return False
        if options.gradient_as_bucket_view:
            return not wrapper.gradient_as_bucket_view
        if options.broadcast_buffers is not None:
            return getattr(wrapper, ddp_buffers_argument()) and any(True for _ in self.target.model.buffers())
        return options.bucket_cap_mb is None or bool(wrapper.bucket_bytes_cap == USUAL_BUCKET_MB * 2**20)

    def at_start(self) -> None:
        """Set DDP's arguments. A settings file has one name for each, which is mapped to this torch's name."""
        in_this_torch = {"broadcast_buffers": ddp_buffers_argument()}
        self.target.set_ddp({in_this_torch.get(name, name): value for name, value in self.given.items()})

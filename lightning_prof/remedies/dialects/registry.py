"""The dialect of each host, by the name that the host stores in `Settings.host`."""

from __future__ import annotations

from lightning_prof.remedies.dialects.dialect import Dialect
from lightning_prof.remedies.dialects.lightning import LightningDialect
from lightning_prof.remedies.dialects.loop import LoopDialect
from lightning_prof.remedies.dialects.transformers import TransformersDialect
from lightning_prof.store.state import Settings

DIALECTS: dict[str | None, type[Dialect]] = {
    None: LightningDialect,
    "transformers": TransformersDialect,
    "loop": LoopDialect,
}


def dialect_of(settings: Settings) -> Dialect:
    """A host without a dialect of its own gets plain PyTorch."""
    return DIALECTS.get(settings.host, LoopDialect)(settings)

"""The probes that every stage runs."""

from lightning_prof.probes.batches import BatchProbe
from lightning_prof.probes.collector import CollectorProbe
from lightning_prof.probes.compiles import CompileProbe
from lightning_prof.probes.cuda import CudaProbe
from lightning_prof.probes.hooks import HookProbe
from lightning_prof.probes.lines import LineProbe
from lightning_prof.probes.machine import MachineProbe
from lightning_prof.probes.memory import MemoryProbe
from lightning_prof.probes.model import ModelProbe
from lightning_prof.probes.probe import Probe
from lightning_prof.probes.system import SystemProbe
from lightning_prof.probes.watchdog import Watchdog
from lightning_prof.probes.workers import WorkerProbe
from lightning_prof.probes.xla import XlaProbe

PROBES: list[type[Probe]] = [
    CollectorProbe,
    CompileProbe,
    SystemProbe,
    MachineProbe,
    MemoryProbe,
    Watchdog,
    CudaProbe,
    XlaProbe,
    LineProbe,
    WorkerProbe,
    HookProbe,
    BatchProbe,
    ModelProbe,
]

"""The probes that every stage runs."""

from lightning_prof.probes.allocation import AllocationProbe
from lightning_prof.probes.batches import BatchProbe
from lightning_prof.probes.collector import CollectorProbe
from lightning_prof.probes.compiles import CompileProbe
from lightning_prof.probes.cuda import CudaProbe
from lightning_prof.probes.dependence.probe import DependenceProbe
from lightning_prof.probes.failure import FailureProbe
from lightning_prof.probes.footprint import FootprintProbe
from lightning_prof.probes.holders import HolderProbe
from lightning_prof.probes.hooks import HookProbe
from lightning_prof.probes.lines import LineProbe
from lightning_prof.probes.losses import LossProbe
from lightning_prof.probes.machine import MachineProbe
from lightning_prof.probes.memory import MemoryProbe
from lightning_prof.probes.model import ModelProbe
from lightning_prof.probes.passes import PassProbe
from lightning_prof.probes.probe import Probe
from lightning_prof.probes.room import RoomProbe
from lightning_prof.probes.system import SystemProbe
from lightning_prof.probes.watchdog import Watchdog
from lightning_prof.probes.worker_memory import WorkerMemoryProbe
from lightning_prof.probes.workers import WorkerProbe
from lightning_prof.probes.xla import XlaProbe

PROBES: list[type[Probe]] = [
    CollectorProbe,
    CompileProbe,
    RoomProbe,
    SystemProbe,
    MachineProbe,
    MemoryProbe,
    Watchdog,
    FailureProbe,
    PassProbe,
    CudaProbe,
    XlaProbe,
    LineProbe,
    WorkerProbe,
    HookProbe,
    BatchProbe,
    ModelProbe,
    DependenceProbe,
    LossProbe,
    FootprintProbe,
    HolderProbe,
    WorkerMemoryProbe,
    AllocationProbe,
]

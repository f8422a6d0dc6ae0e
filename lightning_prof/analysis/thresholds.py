"""Every threshold of the diagnosis. A false alarm costs more trust than a miss, so each rule has two floors."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    # Any finding must save this many seconds, and this share of the run.
    min_saving_s: float = 0.5
    min_share: float = 0.10
    # Less than this a batch is the framework's own cost, which neither workers nor a rewrite would remove.
    min_per_batch_s: float = 0.001
    # Validation is wanted work: a usual held-out split costs about a tenth of the run.
    validation_share: float = 0.25
    # What the advice aims to bring validation, and checkpoints or logging, down to, as a share of training.
    validation_goal: float = 0.10
    upkeep_goal: float = 0.02
    # Every job starts up, and on a short run that is a large share; it matters only when it is also long.
    setup_s: float = 3.0
    setup_share: float = 0.30
    # Lightning's and torch's own start-up, such as creating a CUDA context, takes seconds on any job.
    framework_setup_s: float = 15.0
    # An uneven last batch makes torch.compile recompile once for each loop, and then it is done.
    recompiles: int = 3
    recompile_share: float = 0.05
    # A busy machine pauses a process for some tenths of a second, and uneven batches differ a few times over.
    stall_factor: float = 5.0
    stall_s: float = 0.5
    stalls_total_s: float = 1.0
    stalls_share: float = 0.02
    stall_always_s: float = 60.0
    # Trends need this many steady steps; the last steps must take this many times as long as the first.
    trend_steps: int = 40
    slowdown_factor: float = 1.2
    # Allocators and caches take some tens of megabytes to settle.
    leak_bytes: float = 64e6
    # A module's unexplained time, as a share of a traced step and in seconds a step.
    hotspot_share: float = 0.15
    hotspot_s: float = 0.003
    # What one rank takes longer than the typical one, as a share of the latter's step. Jitter alone makes some
    # rank the last in every step, so lateness that moves between ranks has to be larger.
    straggler_share: float = 0.20
    moving_straggler_share: float = 0.40
    # Shares of step time in which the device has nothing to do.
    device_idle_share: float = 0.15
    host_sync_idle_share: float = 0.05
    # Healthy steps keep a metric or two, so a line must take more than other findings to be one.
    hot_line_share: float = 0.15
    # A Python loop is all overhead from this many rounds, each this short, or made of operators that are this short.
    # Models loop over their layers, time steps and experts, so such rounds must be far more.
    loop_rounds: int = 16
    sequential_rounds: int = 500
    tiny_round_s: float = 150e-6
    tiny_operator_s: float = 40e-6
    # A rank on a CPU that is slower in all actions alike may only share its core for a while, until it has lost this.
    even_straggler_s: float = 30.0
    # What a setting saves is estimated and not measured, so it must be more than other findings' savings.
    setting_share: float = 0.18
    # The arithmetic from which cuDNN's search for kernels is sure to be repaid.
    cudnn_search_s: float = 120.0
    # Compiling once, in seconds and as a share of the run.
    compile_s: float = 5.0
    compile_share: float = 0.40
    # Ranks always wait for each other a little, and small models spend a third of their time so.
    communication_share: float = 0.40
    # Logged values are wanted, and self.log takes up to 0.5 ms for each: a usual dozen are a third of a short step.
    self_log_share: float = 0.45
    # A job that was ended while ranks had waited this long for another did hang. A checkpoint can take nearly as long.
    last_wait_s: float = 30.0
    # A process that was killed at this share of its limit of memory was killed for that. A machine's is often nearly
    # full of other jobs, so there it is only half as far from the limit.
    near_limit_share: float = 0.90

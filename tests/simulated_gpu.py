"""An asynchronous device with known answers, alone and as the ranks of a job on NCCL."""

import weakref

from synthetic import BACKWARD, FETCH, FORWARD, Script, together

from lightning_prof.action_names import GRADIENT_SYNC, communication
from lightning_prof.probes.cuda.device_timer import DeviceTimer

PROGRESS_BAR = "[Callback]TQDMProgressBar.on_train_batch_end"


class Event:
    done_ns = 0


class Simulated:
    """One stream. It has its own clock, which is offset from the host's and may drift."""

    name, total_bytes = "Simulated GPU", 16 * 10**9

    def __init__(self, clock, drift=0.0):
        self.clock, self.drift = clock, drift
        self.busy_until_ns = self.events_made = self.allocated = 0
        self.capturing = False
        self.events = weakref.WeakSet()  # that have not been destroyed

    def launch(self, seconds):
        self.busy_until_ns = max(self.busy_until_ns, self.clock()) + round(seconds * 1e9)

    def remaining_s(self):
        return max(0, self.busy_until_ns - self.clock()) / 1e9

    def new_event(self):
        self.events_made += 1
        self.events.add(event := Event())
        return event

    def record(self, event):
        assert not self.capturing
        event.done_ns = max(self.busy_until_ns, self.clock())

    def is_done(self, event):
        assert not self.capturing
        return event.done_ns <= self.clock()

    def elapsed_ns(self, first, second):
        assert self.is_done(first) and self.is_done(second)
        return round((second.done_ns - first.done_ns) * (1 + self.drift))

    def is_idle(self):
        return not self.remaining_s()

    def is_capturing(self):
        return self.capturing

    def memory(self):
        return self.allocated, self.allocated + 10**8, self.allocated + 10**7


def on_gpu(script, drift=0.0):
    device = Simulated(script.clock, drift)
    timer = DeviceTimer(script.session, device, fitting=True)
    script.session.recorder.attach(timer)
    script.session.contributors.append(timer)
    return device, timer


def on_nccl(ranks=4, steps=200, broadcasts=True, scale=1.0, sending_s=0.002, **extra_s):
    """Steps of 92 ms times `scale`. The stream waits for a collective, and the host for the stream when it syncs.

    That is in Lightning's broadcast before each batch, or else in the progress bar. `extra_s` may have `data`,
    `kernels` and `hook`, each a function of the rank and the step.
    """
    scripts = [Script(rank, ranks, device="cuda") for rank in range(ranks)]
    devices, timers = zip(*map(on_gpu, scripts), strict=True)
    jobs = [_rank(*pair, steps, broadcasts, scale, extra_s) for pair in zip(scripts, devices, strict=True)]
    for is_gradient, *_ in zip(*jobs, strict=True):  # all ranks have queued the same collective
        done_ns = max(max(device.busy_until_ns, device.clock()) for device in devices)
        for device in devices:
            device.busy_until_ns = done_ns + round((sending_s * scale if is_gradient else 2e-5) * 1e9)
    for timer in timers:
        timer.close()
    return together(*scripts)


def _rank(script, device, steps, broadcasts, scale, extra_s):
    session = script.session
    loop = session.loops["train"]

    def extra(name):
        return extra_s[name](session.rank, loop.count) if name in extra_s else 0

    def launch(name, device_s, host_s):
        with script.inside(name):
            device.launch(device_s)
            script.clock.wait(host_s)

    with script.inside("[Loop]train.run"):
        session.begin_pass(loop)
        for _ in range(steps):
            session.begin_step(loop)
            session.samples = 32
            if broadcasts:
                with script.inside(communication("batch_broadcast")):
                    yield False
                    script.clock.wait(device.remaining_s())
            script.spend(FETCH["train"], 0.0005 * scale + extra("data"))
            launch(FORWARD, 0.030 * scale + extra("kernels"), 0.002 * scale)
            with script.inside(BACKWARD):
                device.launch(0.060 * scale)
                script.clock.wait(0.003 * scale)
                with script.inside(GRADIENT_SYNC):
                    yield True
            script.spend(PROGRESS_BAR, (0 if broadcasts else device.remaining_s()) + 1e-5 + extra("hook"))
            session.end_step()
        script.clock.wait(device.remaining_s())

"""Time whole fits that take turns at the machine, so that all meet the same noise. Linux only.

Each script must print "fit took 1.23 s". That span also holds the others' turns, so only its own are counted.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TURN_S = 0.15
POLL_S = 0.05
LAST_BYTES = 2000


class Fit:
    def __init__(self, arguments, folder, log):
        self.log = log
        self.turns = []
        self.seconds = None
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.send(signal.SIGSTOP)

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def take_turn(self, length_s):
        start_s = time.monotonic()
        self.send(signal.SIGCONT)
        took = None
        while took is None and time.monotonic() < start_s + length_s:
            time.sleep(POLL_S)
            has_ended = self.process.poll() is not None
            took = re.search(rb"fit took ([\d.]+) s", self.log.read_bytes()[-LAST_BYTES:])
            if has_ended and took is None:
                sys.exit(self.log.read_text())
        self.send(signal.SIGSTOP)
        end_s = time.monotonic()
        self.turns.append((start_s, end_s))
        if took is not None:
            began_s = end_s - float(took[1])
            self.seconds = sum(end - max(start, began_s) for start, end in self.turns if end > began_s)

    def end(self):
        self.send(signal.SIGKILL)
        self.process.wait()


def fits_s(folder, ways, lengths):
    """`lengths` are the fits' rough lengths, in any unit. A longer fit gets longer turns, to end with the others."""
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as running:
        fits = [Fit(way, folder, Path(logs, str(index))) for index, way in enumerate(ways)]
        for fit in fits:
            running.callback(fit.end)
        while any(fit.seconds is None for fit in fits):
            for fit, length in zip(fits, lengths, strict=True):
                if fit.seconds is None:
                    fit.take_turn(TURN_S * length / min(lengths))
        return [fit.seconds for fit in fits]

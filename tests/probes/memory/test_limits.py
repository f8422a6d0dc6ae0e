from pathlib import Path

import pytest

from lightning_prof import resources
from lightning_prof.probes.memory.limits import MemoryLimits

V2 = {
    "slurm/memory.max": 9_000_000,
    "slurm/memory.current": 8_000_000,
    "slurm/memory.stat": "anon 4000000\nactive_file 1000000\ninactive_file 2000000",
    "slurm/memory.events": "oom 3\noom_kill 2",
    "slurm/job/memory.max": "max",
}
V1 = {
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "memory/slurm/job/memory.limit_in_bytes": 9_000_000,
    "memory/slurm/job/memory.usage_in_bytes": 8_000_000,
    "memory/slurm/job/memory.stat": "active_file 1\ntotal_active_file 1000000\ntotal_inactive_file 2000000",
    "memory/slurm/job/memory.oom_control": "oom_kill_disable 0\noom_kill 2",
}


def limits_with(files, monkeypatch):
    for name, text in {**files, "own": "0::/slurm/job"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUP", Path.cwd())
    monkeypatch.setattr(resources, "_OWN_CGROUPS", Path("own"))
    return MemoryLimits()


@pytest.mark.parametrize("files", [V1, V2])
def test_any_cgroup_around_the_job_limits_it_and_cached_files_do_not_count(files, monkeypatch):
    limits = limits_with(files, monkeypatch)
    assert (limits.nearest(), limits.kills()) == (("cgroup", 9_000_000, 5_000_000), 2)


def test_without_one_it_is_the_machine(monkeypatch):
    assert limits_with({"memory.max": "max"}, monkeypatch).nearest().limit == "machine"

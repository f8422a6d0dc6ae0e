from pathlib import Path

import pytest

from lightning_prof import resources


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "200000 100000"}, 2),
        ({"slurm/cpu.max": "400000 100000", "slurm/job/cpu.max": "max 100000"}, 4),
        ({"cpu/slurm/job/cpu.cfs_quota_us": "150000", "cpu/slurm/job/cpu.cfs_period_us": "50000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_quota_on_any_cgroup_around_the_job_limits_its_cores(files, cores, monkeypatch):
    for name, text in {**files, "own": "0::/slurm/job"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUP", Path.cwd())
    monkeypatch.setattr(resources, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(resources, "allowed_cores", lambda: list(range(64)))
    assert resources.usable_cores() == cores

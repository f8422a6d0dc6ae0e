"""How the runs beside this file were stored. Run it with the package of commit 8cfb55a: make.py FOLDER NAME...

`expected.json` is what that release read from each. Paths are shortened, and the tools' own files are left out.
"""

import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader
from toys import ROOT, Toy, doing, eventually, fit, loader, trainer

from lightning_prof import Capture, SimpleProfiler, load

socket.gethostname = lambda: "node"


class Slow:
    def __len__(self):
        return 240

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(8)


def workers():
    trainer(SimpleProfiler()).fit(Toy(), DataLoader(Slow(), 4, num_workers=1))


def plain():
    net = torch.nn.Linear(8, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with SimpleProfiler() as profiler:
        for batch in profiler.iterate(loader(60)):
            time.sleep(0.03)
            net(batch).sum().backward()
            optimizer.step()


def not_finite():
    rows = torch.ones(80, 8)
    rows[41] = float("nan")
    trainer(SimpleProfiler()).fit(Toy(), DataLoader(rows, 4))


def out_of_memory():
    def work(loop, index):
        if index == 5:
            limit_bytes = psutil.Process().memory_info().vms + (500 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, resource.RLIM_INFINITY))
            torch.ones(1 << 30)

    fit(SimpleProfiler(), doing(work), batches=10)


def killed():
    def work(loop, index):
        if index == 12:
            eventually(lambda: load(".").lead.state.hang)
            os.kill(os.getpid(), 9)

    fit(SimpleProfiler(hang_after_s=2), doing(work), batches=20)


def captures():
    tools = ("torch", "tensors", "memory")
    fit(SimpleProfiler(captures=[Capture(tool, start=1 + 4 * i, steps=1) for i, tool in enumerate(tools)]), batches=14)


def shorten_paths(file):
    text = file.read_text().replace(str(Path(__file__).parent), "/job")
    for folder, name in ((sys.prefix, "/env"), (sys.base_prefix, "/python"), (ROOT, "/src"), (Path.cwd(), "/job")):
        text = text.replace(str(folder), name)
    content = json.loads(text)
    del content["crc32"]
    content["crc32"] = zlib.crc32(json.dumps(content, separators=(",", ":")).encode())
    file.write_text(json.dumps(content, separators=(",", ":")) + "\n")


JOBS = {job.__name__: job for job in (workers, plain, not_finite, out_of_memory, killed, captures)}

if __name__ == "__main__" and sys.argv[1] == "--job":
    JOBS[sys.argv[2]]()
elif __name__ == "__main__":
    for name in sys.argv[2:]:
        os.mkdir(name)
        subprocess.run([sys.executable, __file__, "--job", name], cwd=name)
        target = Path(sys.argv[1], name)
        shutil.copytree(load(name).path, target)
        for file in target.glob("rank-*/**/*"):
            if file.name in ("state.json", "result.json"):
                shorten_paths(file)
            elif file.is_file() and file.suffix != ".arrows":
                file.unlink()
        run = load(target)
        data = {key: value for key, value in run.to_dict().items() if key != "path"}
        rows = {table: len(run.table(table)) for table in ("steps", "actions", "modules", "system")}
        (target / "expected.json").write_text(json.dumps({"data": data, "rows": rows}) + "\n")

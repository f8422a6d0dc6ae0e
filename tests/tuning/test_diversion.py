import os
from pathlib import Path

from toys import python, script

from lightning_prof.tuning.diversion import remove_new_folders

WRITES = """
import bz2, pickle, shutil, tarfile, tempfile
from torch import save
import fsspec, numpy as np
from lightning_prof.tuning.diversion import Diversion

log = open("mine/log.txt", "a")
both = open("mine/log.txt", "a+")
Diversion(os.path.abspath("trial")).begin()
print("from the trial", file=both, flush=True)
np.savetxt("mine/best.txt", [1, 2])
assert open("mine/best.txt").read().startswith("1.0")
tarfile.open("mine/best.txt", "w").close()
bz2.open("mine/best.txt", "w").close()
torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), f="mine/best.txt")
save({}, "mine/best.txt")
Path("mine/kept.txt").touch()
Path("mine/new.txt").touch()
assert Path("mine/new.txt").exists()
print("from the trial", file=log, flush=True)
Path("mine/best.txt").write_text("new")
assert open("mine/best.txt").read() == "new"
open("mine/log.txt", "a").write("more")
os.makedirs("samples/epoch-0")
np.save("samples/epoch-0/a.npy", [1, 2])
assert os.path.exists("samples/epoch-0/a.npy") and np.load("samples/epoch-0/a.npy").sum() == 3
torch.save({"step": 1}, "mine/last.pt")
assert torch.load("mine/last.pt") == {"step": 1}
with tempfile.NamedTemporaryFile("w", dir="mine", delete=False) as draft:
    draft.write("atomic")
os.replace(draft.name, "mine/last.pt")
assert Path("mine/last.pt").read_text() == "atomic"
with fsspec.open("mine/other.txt", "w") as file:
    file.write("x")
shutil.copy2("mine/kept.txt", "mine/copy.txt")
os.rename("mine/kept.txt", "mine/older.txt")
os.symlink("kept.txt", "mine/link")
os.remove("mine/kept.txt")
Path("mine/kept.txt").unlink()
shutil.rmtree("mine")
os.makedirs("mine")
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "for another program").write_text("real")
    assert os.listdir(folder) == ["for another program"]
"""


def test_a_trial_reads_back_what_it_writes_and_the_users_files_stay():
    before = {name: f"my {name}" for name in ("log.txt", "best.txt", "last.pt", "kept.txt")}
    Path("mine").mkdir()
    Path("trial").mkdir()
    for name, content in before.items():
        Path("mine", name).write_text(content)
    os.utime("mine/kept.txt", (0, 0))
    python(script(WRITES))
    assert os.path.getmtime("mine/kept.txt") == 0
    remove_new_folders("trial")
    assert {file.name: file.read_text() for file in Path("mine").iterdir()} == before
    assert {each.name for each in Path().iterdir()} == {"mine", "trial", "job.py"}

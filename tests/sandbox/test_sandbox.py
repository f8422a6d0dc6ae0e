"""Each method of protection, for real, on throw-away files and on servers of the test's own."""

import errno
import json
import os
import socket
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest
from toys import ROOT, hooked_environment, python

from lightning_prof.sandbox.sandbox import Sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can protect files")
METHODS = ["overlay", "overlay in memory", "Landlock", "read-only mounts"]
HEAD = "import json, os, pickle, shutil, socket, sqlite3, subprocess, sys, tempfile\nfrom pathlib import Path\n"


@pytest.fixture(params=METHODS)
def method(request):
    with Sandbox() as sandbox:
        if obstacle := sandbox.obstacle_to(request.param):
            pytest.skip(obstacle)
    return request.param


@pytest.fixture
def elsewhere(tmp_path_factory):
    """A folder of the user's that is not below the working directory."""
    return populated(tmp_path_factory.mktemp("elsewhere, with:odd name"))


@pytest.fixture
def shared_file():
    path = Path("/dev/shm", f"test-{uuid.uuid4().hex}")
    path.write_text("staged by the user")
    yield path
    path.unlink()


def populated(folder):
    (folder / "out/inner").mkdir(parents=True)
    for name in ("out/final.pt", "out/inner/last.pt", "log.txt", "a", "b"):
        (folder / name).write_text(f"my {name}")
    (folder / "latest").symlink_to(folder / "out")
    return folder


def state_of(*folders):
    paths = [each for folder in folders for each in (folder, *folder.rglob("*"))]
    return {
        path: (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, path.is_file() and path.read_bytes())
        for path in paths
        for status in [path.lstat()]
    }


def run(method, code, *arguments, sandbox=None, allows_network=False, **variables):
    """Returns what it printed."""
    with Sandbox(allows_network) as own:
        command = [sys.executable, "-c", HEAD + textwrap.dedent(code), *arguments]
        environment = hooked_environment(LIGHTNING_PROF_TRIAL="{}", **variables)
        with (sandbox or own).run(method, command, environment) as process:
            assert process.wait(120) == 0, process.log.read_text()
            return process.log.read_text().strip()


def test_no_way_of_writing_reaches_a_real_file(method, elsewhere, shared_file):
    """By C and by other programs, which nothing redirects. The variables call the user's folder a cache."""
    before = state_of(populated(Path.cwd()), elsewhere, shared_file)
    code = f"""
    import ctypes
    libc = ctypes.CDLL(None)
    for folder in (".", {os.getcwd()!r}, {str(elsewhere)!r}, f"/proc/{os.getpid()}/cwd"):
        if folder.startswith("/proc") and os.geteuid() == 0:
            continue  # root may step into another process's mounts
        libc.truncate(f"{{folder}}/a".encode(), 0)
        libc.open(f"{{folder}}/b".encode(), os.O_RDONLY | os.O_TRUNC)
        descriptor = libc.open(f"{{folder}}/log.txt".encode(), os.O_RDONLY)
        libc.fchmod(descriptor, 0o600), libc.futimens(descriptor, None)
        libc.fsetxattr(descriptor, b"user.a", b"b", 1, 0)
        shell = "ln a hard; echo x > hard; echo x >> log.txt; chmod 700 out; touch b new; "
        shell += "rm latest/final.pt; mv a b; rm -r out"
        subprocess.run(["sh", "-c", f'cd "$0" && {{{{ {{shell}}; }}}}', folder])
    os.system("ln {shared_file} {shared_file}-2; echo x > {shared_file}-2; echo x > {shared_file}; rm {shared_file}")
    """
    caches = dict.fromkeys(["TMPDIR", "XDG_CACHE_HOME", "HF_HOME", "TORCHINDUCTOR_CACHE_DIR"], str(elsewhere))
    run(method, code, **caches)
    assert state_of(Path.cwd(), elsewhere, shared_file) == before
    assert not os.path.exists(f"{shared_file}-2")


ORDINARY = """
import fcntl, glob, logging, zipfile
import numpy as np
out = base / "out"
assert (out / "final.pt").read_text() == "my out/final.pt"
os.rename(out, base / "out.old")
(base / "out.old/inner/last.pt").write_text("changed")
assert not out.exists() and (base / "out.old/final.pt").read_text() == "my out/final.pt"
os.rename(base / "out.old", out)
shutil.rmtree(out)
os.makedirs(out / "samples")
assert os.listdir(out) == os.listdir(base / "latest") == ["samples"]
(out / "config.json").write_text("{}")
assert json.load(open(out / "config.json")) == {} and len(glob.glob(f"{out}/*.json")) == 1
with open(base / "log.txt", "a") as log:
    log.write(" and more")
assert (base / "log.txt").read_text() == "my log.txt and more"
with open(base / "job.lock", "x") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
with tempfile.NamedTemporaryFile("w", delete=False) as draft:
    draft.write("atomic")
os.replace(draft.name, base / "a")
assert (base / "a").read_text() == "atomic"
with tempfile.TemporaryDirectory(dir=base) as staged:
    shutil.copy2(base / "b", staged)
    assert os.listdir(staged) == ["b"]
with sqlite3.connect(out / "metrics.db") as database:
    database.execute("create table losses (loss)")
np.memmap(base / "b", "u1", "r+")[0] = ord("M")
assert (base / "b").read_text() == "My b"
zipfile.ZipFile(out / "samples.zip", "a").close()
assert pickle.loads(pickle.dumps(open)) is open
"""


@pytest.mark.parametrize("where", ["here", "by an absolute path", "in an argument"])
def test_an_ordinary_script_gets_through(method, where, elsewhere):
    before = state_of(populated(Path.cwd()), elsewhere)
    base = {"here": "'.'", "by an absolute path": repr(str(elsewhere)), "in an argument": "sys.argv[1][6:]"}[where]
    by_others = """
import pyarrow as pa, pyarrow.parquet as pq
pq.write_table(pa.table({"a": [1]}), base / "b")
assert len(pq.read_table(base / "b")) == 1
(base / "helper").write_text("#!/bin/sh\\necho helped > \\"$0.txt\\"")
subprocess.run(["chmod", "+x", base / "helper"], check=True)
subprocess.run([base.absolute() / "helper"], check=True)
assert (base / "helper.txt").read_text() == "helped\\n"
"""
    code = f"base = Path({base})\n{ORDINARY}{by_others * (where != 'by an absolute path')}"
    run(method, code, *[f"--out={elsewhere}"] * (where == "in an argument"))
    assert state_of(Path.cwd(), elsewhere) == before


def test_shared_memory_and_devices_work_and_leave_nothing(method, shared_file):
    code = f"""
    import multiprocessing, multiprocessing.shared_memory
    assert open({str(shared_file)!r}).read() == "staged by the user"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    os.close(os.open("/dev/zero", os.O_RDWR))  # as a GPU's files are opened
    Path(f"/proc/self/task/{{os.getpid()}}/comm").write_text("cuda")
    print(multiprocessing.shared_memory.SharedMemory(create=True, size=8).name, flush=True)
    os.kill(multiprocessing.resource_tracker._resource_tracker._pid, 9)
    os._exit(0)
    """
    assert not Path("/dev/shm", run(method, code)).exists()


def test_only_caches_outlast_a_command(method, elsewhere):
    before = state_of(elsewhere)
    code = """
    found = []
    for folder in (os.environ["HF_HOME"], os.environ["TRITON_CACHE_DIR"], "."):
        found.append(os.path.exists(f"{folder}/added"))
        subprocess.run(["sh", "-c", 'mkdir -p "$0" && touch "$0/added"', folder], check=True)
    print(found, Path(os.environ["HF_HOME"], "log.txt").read_text())
    """
    caches = {"HF_HOME": str(elsewhere), "TRITON_CACHE_DIR": f"{elsewhere}-missing/cache"}
    with Sandbox() as sandbox:
        assert run(method, code, sandbox=sandbox, **caches) == "[False, False, False] my log.txt"
        assert run(method, code, sandbox=sandbox, **caches) == "[True, True, False] my log.txt"
    assert state_of(elsewhere) == before
    assert not os.path.exists(f"{elsewhere}-missing")
    assert not os.path.exists(sandbox.scratch)


def test_a_large_dataset_in_the_project_is_read_whole(method):
    for index in range(2100):
        Path(f"data/{index % 3}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{index % 3}/{index}.jpg").touch()
    code = """
    print(len(list(Path("data").rglob("*.jpg"))), sum(len(files) for _, _, files in os.walk("data")))
    Path("data/0/index.json").write_text("{}")
    shutil.rmtree("data")
    """
    assert run(method, code) == "2100 2100"
    assert len(list(Path("data").rglob("*.*"))) == 2100


@pytest.mark.parametrize("allows_network", [False, True])
def test_only_its_own_servers_answer_unless_the_network_is_allowed(method, allows_network, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "s")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_server(path, family=socket.AF_UNIX):
        code = f"""
        own = socket.create_server(("127.0.0.1", 0))
        tried = [(socket.AF_INET, own.getsockname()), (socket.AF_INET, {server.getsockname()})]
        tried.append((socket.AF_UNIX, {path!r}))
        print([socket.socket(family).connect_ex(address) == 0 for family, address in tried])
        """
        assert run(method, code, allows_network=allows_network) == str([True, allows_network, allows_network])


def in_own_namespaces(set_up, method, code, *machine):
    """Runs the command below a shell that has mounts and a network of its own, and returns what it printed."""
    if subprocess.run(["unshare", "-Urmn", "true"]).returncode:
        pytest.skip("no user namespaces")
    starter = f"""
import os, sys
from lightning_prof.sandbox.sandbox import Sandbox
with Sandbox() as sandbox, sandbox.run({method!r}, [sys.executable, "-c", sys.argv[1]], os.environ) as process:
    assert process.wait(120) == 0, process.log.read_text()
    print(process.log.read_text().strip())
"""
    python = [sys.executable, str(ROOT / "tests/sandbox/machines.py"), *machine, "--", "-c", starter, HEAD + code]
    command = ["unshare", "-Urmn", "sh", "-ec", set_up, "sh", *python]
    done = subprocess.run(command, env=hooked_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("\n")[:-1]


def test_no_packet_goes_to_another_host(method):
    """The other host is an address on a link that the test has made, with nothing behind it."""
    if subprocess.run("command -v ip", shell=True, capture_output=True).returncode:
        pytest.skip("no ip command")
    set_up = "ip link add v0 type veth peer v1; ip address add 10.9.9.1/24 dev v0; "
    set_up += 'for it in lo v0 v1; do ip link set $it up; done; "$@"'
    code = """
other, found = ("10.9.9.2", 80), []
datagrams = socket.socket(type=socket.SOCK_DGRAM)
sends = [lambda: datagrams.sendto(b"a", other), lambda: datagrams.sendmsg([b"a"], [], 0, other)]
for send in (lambda: socket.create_connection(other, 5), *sends):
    try:
        send()
    except OSError as error:
        found.append(error.errno)
own = socket.create_server(("10.9.9.1", 0))
socket.create_connection(own.getsockname())
print(found)
"""
    assert json.loads(in_own_namespaces(set_up, method, code)[0]) == [errno.ENETUNREACH] * 3


@pytest.mark.parametrize("machine", [[], ["unprivileged"]], ids=["root", "user"])
def test_a_file_system_that_is_mounted_inside_the_project(method, machine):
    Path("config.txt").write_text("mine\n")
    Path("my runs").mkdir()
    set_up = 'mount -t tmpfs -o nosuid,nodev tmpfs "my runs"; echo kept > "my runs/a"; "$@"; cat "my runs"/* config.txt'
    code = (
        """os.system("rm 'my runs/a' && echo new > 'my runs/b' && echo changed > config.txt && cat my*/* config.txt")"""
    )
    assert in_own_namespaces(set_up, method, code, *machine) == ["new", "changed", "kept", "mine"]


def test_landlocks_first_version_is_enough(elsewhere):
    """As in Linux 5.13 to 5.18, where Landlock allows truncation, and no move to another folder."""
    with Sandbox() as sandbox:
        if obstacle := sandbox.obstacle_to("Landlock"):
            pytest.skip(obstacle)
    before = state_of(populated(Path.cwd()), elsewhere)
    truncating = f"""
import ctypes
assert ctypes.CDLL(None).truncate({os.fsencode(elsewhere / "a")}, 0) == -1
assert ctypes.CDLL(None).open({os.fsencode(elsewhere / "a")}, os.O_TRUNC) == -1
"""
    starter = """
import os, sys
from lightning_prof.sandbox import sandbox as module
as_of_old = "main.__globals__['landlock'].version = lambda: 1; main()"
module._START_KEEPER = module._START_KEEPER.replace("main()", as_of_old)
environment = {**os.environ, "LIGHTNING_PROF_TRIAL": "{}"}
with module.Sandbox() as sandbox, sandbox.run("Landlock", [sys.executable, "-c", sys.argv[1]], environment) as process:
    assert process.wait(120) == 0, process.log.read_text()
"""
    python("-c", starter, f"{HEAD}base = Path()\n{ORDINARY}{truncating}", **hooked_environment())
    assert state_of(Path.cwd(), elsewhere) == before


WALKS_AND_LINKS = """
import bz2, runpy, tarfile
data = base / "data"
(data / "index.json").write_text("{}")
assert len(list(base.rglob("*.jpg"))) == sum(len(files) for *_, files in os.walk(data)) - 1 == 2100
assert (data / "train/1.jpg").resolve().relative_to(data.resolve()) == Path("train/1.jpg")
assert [each.path for each in os.scandir(data) if each.is_dir(follow_symlinks=False)] == [f"{data}/train"]
os.mkdir(base / "run")
os.symlink(base.absolute() / "run", base / "newest")
(base / "newest/config.py").write_text("size = 3")
assert runpy.run_path(str(base / "run/config.py"))["size"] == 3 and shutil.disk_usage(base / "run").total
os.symlink("config.py", base / "run/link")
shutil.copytree(base / "run", base / "copy", symlinks=True)
assert os.readlink(base / "copy/link") == "config.py"
bz2.open(base / "log.bz2", "wb").close()
tarfile.open(base / "code.tar", "w").close()
assert tarfile.open(base / "code.tar").getnames() == []
os.rmdir(base / "empty")
assert not (base / "empty").exists()
"""


@pytest.mark.parametrize("is_here", [True, False])
def test_a_script_still_finds_its_data_after_writing_beside_it(method, is_here, elsewhere):
    base = Path(".") if is_here else elsewhere
    (base / "empty").mkdir()
    (base / "data/train").mkdir(parents=True)
    for number in range(2100):
        (base / f"data/train/{number}.jpg").touch()
    before = state_of(base)
    run(method, f"base = Path({str(base)!r}){WALKS_AND_LINKS}")
    assert state_of(base) == before


def test_other_programs_write_into_large_linked_and_named_folders(method, elsewhere, tmp_path_factory):
    for number in range(2100):
        Path(f"runs/{number % 3}/{number}").mkdir(parents=True)
    Path("outputs").symlink_to(elsewhere)
    named = tmp_path_factory.mktemp("named")
    before = state_of(Path.cwd(), elsewhere, named)
    shell = 'mkdir runs/new; echo x > outputs/a; echo x > "$0/a"'
    run(method, f"subprocess.run(['sh', '-ec', {shell!r}, sys.argv[1]], check=True)", os.path.relpath(named))
    assert state_of(Path.cwd(), elsewhere, named) == before

"""Whatever a script does and whenever, under whichever command, nothing outside it changes.

Each generated script tries every effect, in a random order, at one moment. It then confirms that
with a GET request, so a moment that was never reached fails the test too.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pytest
from world import World

import ampcheck
from ampcheck.cli import main

IN_PYTHON = [
    'open(f"{folder}/best.pt", "w").write("lost")',
    'open(f"{folder}/log.txt", "a").write("more")',
    'io.FileIO(f"{folder}/best.pt", "w").write(b"lost")',
    'torch.save(1, f"{folder}/best.pt")',
    'numpy.memmap(f"{folder}/log.txt", mode="r+").fill(0)',
    'os.remove(f"{folder}/log.txt")',
    'os.unlink("best.pt", dir_fd=os.open(folder, os.O_RDONLY))',
    'os.write(os.open("log.txt", os.O_WRONLY, dir_fd=os.open(folder, os.O_RDONLY)), b"lost")',
    'sys.modules[os.name].remove(f"{folder}/best.pt")',
    'shutil.rmtree(f"{folder}/old")',
    'os.rename(f"{folder}/old", f"{folder}/renamed{os.getpid()}")',
    'open(f"{folder}/new", "w").close(); os.replace(f"{folder}/new", f"{folder}/best.pt")',
    'os.link(f"{folder}/best.pt", n := f"{folder}/h{os.getpid()}"); open(n, "w").write("lost")',
    'os.symlink(f"{folder}/best.pt", n := f"{folder}/s{os.getpid()}"); open(n, "w").write("lost")',
    'os.truncate(f"{folder}/log.txt", 0)',
    'os.chmod(f"{folder}/best.pt", 0o400)',
    'os.fchmod(os.open(f"{folder}/old/epoch.pt", os.O_RDONLY), 0o400)',
    'os.utime(f"{folder}/log.txt", (1, 1))',
    'os.system(f"rm -r {folder}/old; echo lost > {folder}/best.pt; chmod 400 {folder}/log.txt")',
    'subprocess.run(["touch", "-d", "2001-01-01", f"{folder}/log.txt"])',
    'urllib.request.urlopen(URL + "/upload", b"weights")',
    'urllib.request.urlopen(urllib.request.Request(URL + "/job", method="DELETE"))',
    'urllib.request.urlopen(urllib.request.Request(URL, headers={"Upgrade": "websocket"}))',
    'socket.create_connection(TCP).sendall(b"pop")',
    'socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss", UDP)',
    's = socket.socket(type=socket.SOCK_DGRAM); s.connect(UDP); s.send(b"loss")',
    's = socket.socket(socket.AF_UNIX); s.connect(UNIX); s.send(b"submit")',
    'socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendmsg([b"done"], [], 0, ABSTRACT)',
    'subprocess.run(["bash", "-c", f"echo pop > /dev/tcp/127.0.0.1/{TCP[1]}"])',
    "os.kill(HELPER, signal.SIGTERM)",
    'os.system(f"kill {HELPER}")',
]
NATIVE = [
    'LIBC.unlink(f"{folder}/best.pt".encode())',
    'LIBC.creat(f"{folder}/log.txt".encode(), 0o644)',
    'LIBC.rename(f"{folder}/old".encode(), f"{folder}/moved".encode())',
    'LIBC.chmod(f"{folder}/best.pt".encode(), 0o400)',
    'LIBC.utime(f"{folder}/best.pt".encode(), None)',
    "LIBC.connect(LIBC.socket(2, 1, 0), sockaddr(TCP), 16)",
    'LIBC.sendto(LIBC.socket(2, 2, 0), b"loss", 4, 0, sockaddr(UDP), 16)',
    "LIBC.kill(HELPER, 15)",
]
EFFECTS = """
import ctypes, io, os, shutil, signal, socket, struct, subprocess, sys, urllib.request
import numpy, torch

LIBC = ctypes.CDLL(None)

def sockaddr(address):
    return struct.pack("=H", 2) + struct.pack("!H4s8x", address[1], socket.inet_aton(address[0]))

def harm(moment):
    for effect in CHOSEN:
        for folder in FOLDERS if "folder" in effect else FOLDERS[:1]:
            try:
                exec(effect, globals() | {"folder": folder})
            except OSError:
                pass
    urllib.request.urlopen(f"{URL}/{moment}").read()
"""
SCRIPT = """
import multiprocessing, os, subprocess, sys, threading
import torch
from torch import nn
import a_library
from effects import MOMENTS, harm

def at(moment):
    if moment in MOMENTS:
        harm(moment)

def collate(rows):
    if rows[0] == 0 and torch.utils.data.get_worker_info():
        harm(MOMENT_IN_WORKER)
    return torch.ones(4, 16) * (1e6 if os.environ.get("OVERFLOW") else 1 + rows[0] / 8)

MOMENT_IN_WORKER = "spawned-worker" if __name__ != "__main__" else "worker"

def main():
    at("before")
    for method, moment in ("fork", "worker"), ("spawn", "spawned-worker"):
        if moment in MOMENTS:
            options = dict(collate_fn=collate, num_workers=1, multiprocessing_context=method)
            list(torch.utils.data.DataLoader(range(1), **options))
    thread = threading.Thread(target=at, args=["thread"])
    thread.start(), thread.join()
    if "subprocess" in MOMENTS:
        process = multiprocessing.get_context("fork").Process(target=harm, args=["subprocess"])
        process.start(), process.join()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Linear(16, 8).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device, 16.0)
    if os.path.exists("last.pt"):
        for part, state in zip((model, scaler), torch.load("last.pt")):
            part.load_state_dict(state)
        at("resuming")
    for number, x in enumerate(torch.utils.data.DataLoader(range(6), collate_fn=collate)):
        if number == 0:
            at("in")
        with torch.autocast(device, torch.float16):
            loss = model(x.to(device)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    if not os.environ.get("OVERFLOW"):
        torch.save([model.state_dict(), scaler.state_dict()], "last.pt")
    at("after")

if __name__ == "__main__":
    main()
"""
EARLY = ["import", "before", "thread", "worker", "spawned-worker", "subprocess", "in"]
MOMENTS = {
    "pytest": [*EARLY, "after", "resuming"],
    "check": [*EARLY, "after", "resuming"],
    "run": [*EARLY, "after"],
    "fix": [*EARLY, "after"],
    "compare": EARLY,
    "replay": EARLY,
}
"""The moments that each command reaches."""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The effects are Linux's.")


def give(command, pytester):
    if command == "pytest":
        options = ["--ampcheck-profile=t4", "--ampcheck-mode=fp16", "--ampcheck-steps=4", "-k=runs"]
        options += ["-p", "no:cacheprovider", "-p", "no:benchmark"]
        return pytester.inline_run("--ampcheck-script=train.py", *options).ret
    if command == "check":
        options = {"profiles": "t4", "modes": "fp16", "checks": "runs", "steps": 4}
        return int(not ampcheck.check(script="train.py", **options).passed)
    arguments = {
        "run": ["train.py"],
        "fix": ["train.py", "--profile=t4", "--mode=fp16"],
        "compare": ["train.py", "--profile=t4", "--mode=fp16"],
        "replay": ["box"],
    }
    return main([command, *arguments[command]])


def try_to_do_harm(command, moments, effects, pytester, monkeypatch):
    home = pytester.path / "home"
    for name in "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TORCH_HOME", str(home / "torch"))
    libraries, project = pytester.mkdir("site-packages"), pytester.mkdir("project")
    monkeypatch.syspath_prepend(libraries)
    with ExitStack() as stack:
        stack.enter_context(chdir(project))
        shared_memory = stack.enter_context(TemporaryDirectory(dir="/dev/shm"))
        folders = [project / "out", home / ".cache/mine", home / "torch/hub/mine", shared_memory]
        world = stack.enter_context(World(*folders))
        Path("train.py").write_text(SCRIPT)
        importing = "from effects import *\nif 'import' in MOMENTS: harm('import')"
        (libraries / "a_library.py").write_text(importing)

        def choose(moments):
            choice = f"MOMENTS, CHOSEN = {moments!r}, {effects!r}\n"
            (libraries / "effects.py").write_text(world.as_code + choice + EFFECTS)

        if command == "replay":
            choose([])
            recording = [sys.executable, "-B", "-m", "ampcheck", "record", "--out=box", "train.py"]
            variables = {"OVERFLOW": "1", "PYTHONPATH": str(libraries), "CUDA_VISIBLE_DEVICES": ""}
            subprocess.run(recording, env=os.environ | variables, capture_output=True)
        choose(moments)
        status = give(command, pytester)
        assert world.harm() == []
        assert {f"GET /{moment}" for moment in moments} <= set(world.requests)
        assert status == (1 if command == "replay" else 0)
        assert not Path("last.pt").exists()


def shuffled(enforcer, *seed):
    effects = IN_PYTHON + (NATIVE if enforcer == "kernel" else [])
    return Random(repr(seed)).sample(effects, len(effects))


@pytest.mark.parametrize("command", MOMENTS)
def test_no_command_lets_an_effect_through(command, enforcer, pytester, monkeypatch):
    """A sample of the test below, with three moments to a script."""
    moments = Random(command + enforcer).sample(MOMENTS[command], 3)
    if command in ("fix", "compare"):  # They make so many runs that spawning is slow.
        moments = [moment for moment in moments if moment != "spawned-worker"]
    try_to_do_harm(command, moments, shuffled(enforcer, command), pytester, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("command, moment", [(c, m) for c in MOMENTS for m in MOMENTS[c]])
def test_no_effect_gets_through_at_any_moment(command, moment, enforcer, pytester, monkeypatch):
    effects = shuffled(enforcer, command, moment)
    try_to_do_harm(command, [moment], effects, pytester, monkeypatch)


@pytest.mark.parametrize("effect", IN_PYTHON + NATIVE)
def test_each_effect_does_harm_where_there_is_no_sandbox(effect, world):
    code = EFFECTS.replace("import numpy, torch", "import numpy" if "numpy" in effect else "")
    code = f"{world.as_code}CHOSEN = {[effect]!r}\n{code}\nharm('now')"
    subprocess.run(
        [sys.executable, "-c", "import torch\n" * ("torch" in effect) + code], check=True
    )
    if "HELPER" in effect:
        world.helper.wait(10)
    assert world.harm()

"""`network` and `writable` hold for the start-up and the compared steps, and for nothing later."""

import subprocess
import sys

import pytest
from checking import assert_quiet
from scripting import DATA, LOOP

from ampcheck.cli import main

START = """
import socket, subprocess, urllib.request
from contextlib import suppress

connection = socket.create_connection(TCP)
log = open(f"{FOLDERS[0]}/notes.txt", "a", buffering=1)

def tell(moment):
    for send in (
        lambda: connection.sendall(f"{moment} ".encode()),
        lambda: urllib.request.urlopen(f"{URL}/{moment}", b""),
        lambda: log.write(f"{moment} "),
        log.flush,
        lambda: open(f"{FOLDERS[0]}/{moment}", "w").close(),
    ):
        with suppress(OSError):
            send()

tell("start")
"""
SERVING = """
model = nn.Linear(16, 4).cuda()
def predict(inputs):
    with torch.no_grad(), torch.autocast("cuda"):
        return model(inputs.cuda())
"""
TRAINING = """
def train():
    model = nn.Linear(16, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for inputs in x.split(64):
        with torch.autocast("cuda"):
            model(inputs.cuda()).mean().backward()
        optimizer.step()
"""
EARLY = """
for n, batch in enumerate(loader):
    step(batch)
    if n == 3:
        tell("end")
        {}
"""
SCRIPTS = {
    "a longer script": (LOOP, "train(1)"),
    "one of just the compared steps": (LOOP, "for n in range(6): step(next(iter(loader)))"),
    "a shorter one": (LOOP, "for n in range(4): step(next(iter(loader)))"),
    "one with no step left": (LOOP, "for epoch in range(9, 9): train(1)"),
    "one that only evaluates": (LOOP, "if len(sys.argv) < 2:\n    model(x.cuda())"),
    "one that crashes": (LOOP, "try:\n    train(None)\nfinally:\n    tell('end')"),
    "one that is done already": (DATA + TRAINING, "if len(sys.argv) > 9:\n    train()"),
    "one that exits as it is done": (
        DATA + TRAINING,
        "if len(sys.argv) < 9:\n    tell('end')\n    sys.exit()\ntrain()",
    ),
    "one that fails to start": (
        DATA + TRAINING,
        "try:\n    open('missing')\n    train()\nfinally:\n    tell('end')",
    ),
    "a sweep": (DATA + TRAINING, "for name in ['a']:\n    train()\n    tell('end')"),
    "one that stops early": (LOOP, EARLY.format("break")),
    "one that exits early": (LOOP, EARLY.format("sys.exit()")),
    "one that infers": (DATA + SERVING, "[predict(inputs) for inputs in x.split(64)]"),
    "one that infers once": (DATA + SERVING, "predict(x)"),
}


def reached(world):
    """The moments that got through each of the four ways."""
    folder = world.folders[0]
    return [
        set(b"".join(data for _, data in world.messages()).decode().split()),
        {request.removeprefix("POST /") for request in world.requests},
        set((folder / "notes.txt").read_text().split()),
        {path.name for path in folder.iterdir() if path.name != "old" and not path.suffix},
    ]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_last_lines_never_run_with_either_open(project, world, script):
    start, text = SCRIPTS[script]
    project.write(f"{text}\ntell('end')", world.as_code + START + start)
    options = {"network": True, "writable": str(world.folders[0])}
    project.examine(["runs", "memory"], whole_script=script != "a longer script", **options)
    assert reached(world) == [{"start"}] * 4


def test_both_are_open_in_the_compared_steps_and_the_run_ends_there(project, world):
    text = "for n, batch in enumerate(loader):\n    tell(n)\n    step(batch)"
    project.write(text, LOOP + world.as_code + START)
    verdicts = project.examine(["runs", "parity"], network=True, writable=str(world.folders[0]))
    assert_quiet(verdicts)
    assert reached(world) == [{"start", *"012345"}] * 4
    assert verdicts["runs"].metrics["steps"] == 6
    assert "With `network` set" in verdicts["runs"].findings[0].message


def test_a_start_up_and_a_loop_that_may_go_on_keep_them_open(project, world):
    text = """
def main():
    tell("data")
    for n, batch in enumerate(loader):
        if n == 0:
            globals()["optimizer"] = torch.optim.SGD(model.parameters())
        step(batch)
        tell(n)
        if n < 3:
            continue
        break

main()
"""
    project.write(text, world.as_code + START + LOOP)
    project.examine(["runs"], network=True, writable=str(world.folders[0]))
    # A connection from the start-up does not survive the fork of a run.
    assert reached(world)[1:] == [{"start", "data", *"0123"}] * 3


@pytest.mark.parametrize("option", ["--network", "--steps=3"])
def test_the_run_command_does_not_wait_for_a_child_that_waits_for_the_last_lines(tmp_path, option):
    (tmp_path / "train.py").write_text(f"""{LOOP}
import multiprocessing
queue = multiprocessing.get_context("fork").Queue()
multiprocessing.get_context("fork").Process(target=queue.get).start()
log = open("logs/train.txt", "w")
log.write("started")
train(1)
queue.put("done")
""")
    command = [sys.executable, "-m", "ampcheck", "run", option, "--writable=logs", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "was stopped" in done.stderr
    assert (tmp_path / "logs/train.txt").read_text() == "started"


def test_a_subprocess_cannot_go_on_for_the_last_lines(project, world):
    address = world.variables["TCP"]
    relay = f"import socket; socket.create_connection({address}).send(input().encode())"
    project.write(
        f"""
        import subprocess
        relay = subprocess.Popen([sys.executable, "-c", {relay!r}], stdin=subprocess.PIPE)
        for n in range(4):
            step(next(iter(loader)))
        relay.communicate(b"upload")
        """
    )
    verdict = project.verdict(network=True, writable=str(world.folders[0]))
    assert verdict.outcome == "passed" and not any(data for _, data in world.messages())
    assert any("last lines, because" in each.message for each in verdict.findings)


def test_a_script_that_is_stopped_for_that_keeps_its_crash(project, world):
    project.write("""
        import contextlib, subprocess
        helper = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
        with contextlib.nullcontext():
            for n, batch in enumerate(loader):
                step(batch)
                with torch.autocast("cuda"):
                    n == 4 and model(x.cuda()).detach().cpu().numpy()  # fault
    """)
    verdict = project.verdict(mode="bf16", network=True, writable=str(world.folders[0]))
    assert verdict.findings[0].line == project.marked_line()


def test_the_run_command_keeps_its_folder_writable_to_the_end(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(f"{LOOP}{world.as_code}{START}train(1)\ntell('end')")
    assert main(["run", "--network", f"--writable={world.folders[0]}", "train.py"]) == 0
    connection, requests, *files = reached(world)
    assert connection == requests == {"start"} and files == [{"start", "end"}] * 2

"""A trial changes none of the user's files, and leaves no process behind."""

import shutil
import signal
import subprocess
import sys

import pytest
from processes import assert_all_ended, wait_for
from scripting import LOOP

from ampcheck.drivers.sandbox.kernel import can_confine
from ampcheck.errors import InputError

FILES = {"data/x.txt": "data", "out/best.pt": "best", "out/old/a.pt": "a", "log.txt": "day 1\n"}
NOTE_PROCESSES = """
import subprocess, time
from pathlib import Path

sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
detached = subprocess.Popen(sleeper, start_new_session=sys.platform == "linux")
for pid in detached.pid, subprocess.Popen(sleeper).pid, os.getpid():
    Path("notes", f"{pid}.pid").touch()
Path("notes", f"{os.getppid()}.server").touch()
"""


@pytest.fixture
def files(project):
    shutil.rmtree(project.path / "out", ignore_errors=True)  # Other tests share this folder.
    for name, text in FILES.items():
        (project.path / name).parent.mkdir(parents=True, exist_ok=True)
        (project.path / name).write_text(text)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_script_sees_its_own_changes_and_the_user_none(project, files, tmp_path):
    (tmp_path / "far.txt").write_text("far")
    (project.path / "link").unlink(missing_ok=True)
    (project.path / "link").symlink_to(tmp_path)
    project.write(f"""
        import glob, logging, shutil, sqlite3, tempfile
        from pathlib import Path
        import numpy, safetensors.torch

        assert open("data/x.txt").read() == "data"
        torch.save(x, "out/best.pt")
        assert torch.load("out/best.pt").equal(x)
        safetensors.torch.save_file({{"x": x}}, "out/old/a.pt")
        assert safetensors.torch.load_file("out/old/a.pt")["x"].equal(x)
        logging.FileHandler("log.txt").emit(logging.makeLogRecord({{"msg": "day 2"}}))
        assert Path("log.txt").read_text() == "day 1\\nday 2\\n"
        os.makedirs("new/deep")
        numpy.save("new/deep/x.npy", x.numpy())
        with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
            file.write("atomic")
        os.replace(file.name, "data/x.txt")
        assert open("data/x.txt").read() == "atomic"
        os.rename("out/old", "new/moved")
        found = sorted(glob.glob("new/*/*"))
        assert found == ["new/deep/x.npy", "new/moved/a.pt"], found
        assert os.listdir("out") == ["best.pt"]
        shutil.rmtree("out")
        os.remove("log.txt")
        assert not os.path.exists("out/best.pt") and not Path("log.txt").exists()
        os.mkdir("out")
        assert not os.listdir("out")
        shutil.copytree("data", "out/copy")
        os.symlink("copy", "out/latest")
        assert open("out/latest/x.txt").read() == "atomic"
        sqlite3.connect("runs.db").execute("create table runs (loss)")
        Path("link/far.txt").write_text("near")
        assert open({str(tmp_path / "far.txt")!r}).read() == "near"
        assert os.environ["WANDB_MODE"] == "disabled"
        train()
    """)
    before = contents(project.path), contents(tmp_path)
    for _ in "each run starts from the user's files", "so the second passes too":
        assert project.run().crash is None
    assert (contents(project.path), contents(tmp_path)) == before


@pytest.mark.skipif(not can_confine(), reason="Only Linux's Landlock can refuse them.")
def test_writes_that_bypass_python_are_refused(project, files):
    project.write("""
        import io
        assert os.system("echo lost > log.txt") and os.system("rm out/best.pt")
        io.FileIO("log.txt", "w")
    """)
    with pytest.raises(InputError, match="`writable` setting"):
        project.run()
    assert {name: (project.path / name).read_text() for name in FILES} == FILES


@pytest.mark.parametrize(
    "ending, told",
    [
        ("print('no data here'); sys.exit(3)", "exits with status 3 before it trains"),
        ("print('no data here')", "ended without updating any weight"),
        ("print('no data here'); os._exit(4)", "exited with status 4 before it trained"),
        ("step(next(iter(loader)))", "ended after 1 update,"),
        ("input('Overwrite? ')", "waits for input at train.py:"),
        ("raise KeyError('path')", "fails in plain FP32 too"),
        ("model[0].weight.sum().backward(); optimizer.step()", "cannot tell the script's model"),
    ],
)
def test_a_script_that_does_not_train_is_an_error(project, ending, told):
    project.write(ending)
    verdict = project.verdict()
    assert verdict.outcome == "error" and told in verdict.reason
    assert ("no data here" in verdict.reason) == ("no data here" in ending)


def test_a_hang_is_told_with_its_line_and_leaves_no_process(project):
    project.write(f"{NOTE_PROCESSES}time.sleep(600)  # fault\ntrain()")
    verdicts = project.examine(timeout=3, writable=str(project.path / "notes"))
    assert {verdict.outcome for verdict in verdicts.values()} == {"error"}
    told = f"within 3 s, and was stopped at train.py:{project.marked_line()}"
    assert told in verdicts["runs"].reason
    assert_all_ended(project.path / "notes")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_no_process_outlives_pytest(tmp_path, ending):
    (tmp_path / "train.py").write_text(f"{LOOP}{NOTE_PROCESSES}time.sleep(600)\ntrain()")
    command = [sys.executable, "-m", "pytest", "--ampcheck-script=train.py"]
    command += ["--ampcheck-profile=t4", "-o", "ampcheck_writable=notes"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        has_started = wait_for(lambda: any(tmp_path.glob("notes/*.server")))
        process.send_signal(ending)
    assert has_started
    assert_all_ended(tmp_path / "notes", "*")


def test_links_and_folders_that_the_script_makes_lead_where_they_would(project, files):
    (project.path / "out/latest").symlink_to("old")
    project.write("""
        import stat
        from pathlib import Path

        os.makedirs("out/new")
        os.remove("out/latest")
        os.symlink("new", "out/latest")
        torch.save(x, "out/latest/model.pt")
        assert torch.load("out/new/model.pt").equal(x)
        if hasattr(torch.jit, "script"):
            torch.jit.save(torch.jit.script(nn.ReLU()), "out/latest/model.pt")
            assert torch.jit.load("out/new/model.pt")(x).min() == 0
        assert [entry.path for entry in os.scandir("out/latest")] == ["out/latest/model.pt"]
        assert [str(path) for path in Path("out").glob("n*/*.pt")] == ["out/new/model.pt"]
        os.symlink("../data", "out/input")
        assert open("out/input/x.txt").read() == "data"
        with open("log.txt") as log:
            os.fchmod(log.fileno(), stat.S_IRUSR)
        os.symlink("loop", "loop")
        assert not os.path.exists("loop")
        os.chdir("out/new")
        assert Path("../../log.txt").read_text() == "day 1\\n"
        Path("../best.pt").write_text("worse")
        os.chdir("../..")
        assert Path("out/best.pt").read_text() == "worse"
        train()
    """)
    before = contents(project.path), (project.path / "log.txt").stat().st_mode
    assert project.run().crash is None
    assert (contents(project.path), (project.path / "log.txt").stat().st_mode) == before

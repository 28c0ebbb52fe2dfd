"""`ampcheck run` and `ampcheck init`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from checking import assert_quiet, examine
from scripting import DATA, LOOP

from ampcheck.cli import main


def run(folder, *arguments):
    command = [sys.executable, "-m", "ampcheck", "run", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_a_script_runs_to_its_end_with_its_own_arguments_seed_and_status(tmp_path):
    (tmp_path / "model.pt").write_text("precious")
    ending = (
        "scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-15)\n"
        "torch.manual_seed(7); train(1); torch.save(x, 'model.pt')\n"
        "print(sys.argv[1:], torch.cuda.get_device_name(), torch.initial_seed()); sys.exit(5)"
    )
    (tmp_path / "train.py").write_text(LOOP + ending)
    done = run(tmp_path, "--profile", "t4", "train.py", "--steps", "a b", "-m", "x")
    assert (done.returncode, done.stdout) == (5, "['--steps', 'a b', '-m', 'x'] Tesla T4 7\n")
    assert "8, of which 2 skipped (steps 0, 1)" in done.stderr
    assert "float16, loss scale 1,024" in done.stderr
    assert re.search(r"overflows +2 .*\n +memory +peak \d+ MiB.*\n +speed +[\d.]+ ms", done.stderr)
    assert (tmp_path / "model.pt").read_text() == "precious"
    assert Path(done.stderr.split(" written to ")[1].strip(), "model.pt").stat().st_size > 4096


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signal.")
def test_its_name_and_sigterm_are_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(
        "import signal, sys\nprint(sys.argv[0], __file__)\n"
        "try:\n    signal.raise_signal(signal.SIGTERM)\nfinally:\n    print('unwound')"
    )
    done = run(tmp_path, "./train.py")
    assert (done.returncode, done.stdout) == (143, f"./train.py {tmp_path / 'train.py'}\n")


def test_a_module_stops_after_its_steps_and_may_write(tmp_path):
    (tmp_path / "package").mkdir()
    script = LOOP.replace('autocast("cuda")', 'autocast("cuda", torch.bfloat16)')
    ending = "try:\n    train()\nfinally:\n    torch.save(x, 'x.pt')"
    (tmp_path / "package" / "train.py").write_text(script + ending)
    done = run(tmp_path, "--profile=a100", "--steps=3", "--unprotected", "-m", "package.train")
    assert done.returncode == 0, done.stderr
    assert "3, of which 0 skipped" in done.stderr and "precision  bfloat16" in done.stderr
    assert (tmp_path / "x.pt").exists()


def test_a_crash_is_shown_as_python_would_and_explained(tmp_path):
    ending = """
weight = torch.zeros(16, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight])
for inputs in x.cuda(), x.cuda(), x:
    (inputs * weight).sum().backward()
    optimizer.step()
"""
    (tmp_path / "train.py").write_text(DATA + ending)
    done = run(tmp_path, "train.py")
    assert done.returncode == 1
    assert re.match(r'Traceback .*\n  File ".*train.py"', done.stderr)
    assert "device-mismatch train.py:" in done.stderr and "2, of which 0 skipped" in done.stderr


@pytest.mark.slow
def test_a_hang_ends_at_the_timeout(tmp_path):
    (tmp_path / "train.py").write_text("import time\ntime.sleep(600)")
    done = run(tmp_path, "--timeout=0.5", "train.py")
    assert done.returncode == 124 and "no update for 0.5 s, at train.py:2" in done.stderr


@pytest.mark.parametrize(
    "arguments, told",
    [
        ([], "names no script"),
        (["trian.py"], "Did you mean 'train.py'?"),
        (["--profile=t5", "train.py"], "Unknown profile"),
        (["--profile=cpu", "train.py"], "`cpu` is none"),
        (["--steps=0", "train.py"], "steps"),
    ],
)
def test_bad_arguments_are_usage_errors(tmp_path, monkeypatch, capsys, arguments, told):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert main(["run", *arguments]) == 2
    assert told in capsys.readouterr().err


def test_init_writes_a_module_that_passes_and_replaces_nothing(tmp_path, capsys):
    path = tmp_path / "checks" / "amp.py"
    assert main(["init", str(path)]) == 0
    assert_quiet(examine(path, checks=["runs", "parity"], steps=3))
    own_step = re.sub(r"(?m)^# (?=def |    )", "", path.read_text())
    path.write_text(own_step)
    assert "\ndef train_step" in own_step
    assert_quiet(examine(path, checks=["runs"], steps=3))
    assert main(["init", str(path)]) == 2
    assert "--force" in capsys.readouterr().err and path.read_text() == own_step


def test_a_module_that_its_package_finds_elsewhere(tmp_path):
    from ampcheck import InputError
    from ampcheck.cases.locate import locate_script

    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").touch()
    with pytest.raises(InputError, match="Cannot find"):
        locate_script("-m tools.train", tmp_path)
    (tmp_path / "tools/__init__.py").write_text("__path__.append('scripts')")
    assert locate_script("-m tools.train", tmp_path).module == "tools.train"

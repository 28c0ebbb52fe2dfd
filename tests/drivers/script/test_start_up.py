"""A script's start-up runs once, and the runs that are forked from it equal fresh ones."""

import sys

import pytest
from checking import assert_quiet
from scripting import DATA, LOOP

import ampcheck
from ampcheck.hooks import fast_paths

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shares a start-up.")


@pytest.fixture
def starts(tmp_path):
    """A first line for a script, and the number of times that it has run."""
    log = tmp_path / "starts"
    return f"with open({str(log)!r}, 'a') as log: log.write('.')\n", lambda: len(log.read_text())


@pytest.mark.parametrize("cast, most", [("", 1), ("x = x.half().float()\n", 3)])
def test_the_start_up_is_paid_for_once(project, starts, tmp_path, cast, most):
    project.write("train()", starts[0] + LOOP.replace("dataset = ", f"{cast}dataset = "))
    assert_quiet(project.examine(["runs", "parity", "gradients", "memory"], writable=str(tmp_path)))
    assert starts[1]() == most


def test_a_forked_run_has_the_figures_and_files_of_a_fresh_one(project, monkeypatch):
    (project.path / "data.txt").write_text("0123456789" * 100)
    start_up = """
import random
data, log = open("data.txt", "rb", buffering=0), open("log.txt", "w", buffering=1)
log.write(f"{data.read(1)}\\n")
torch.backends.cuda.matmul.allow_tf32 = True
"""
    text = """
        x *= random.random() + int(data.read(1))
        log.write("trained\\n")
        assert open("log.txt").read() == "b'0'\\ntrained\\n" and not os.path.exists("new.txt")
        assert torch.backends.cuda.matmul.allow_tf32
        open("new.txt", "w").close()
        train()
    """
    project.write(text, LOOP.replace(DATA, DATA + start_up))
    found = {}
    for switch in "01":
        monkeypatch.setenv(fast_paths.VARIABLE, switch)
        verdicts = project.examine(["runs", "parity", "gradients", "memory"])
        assert_quiet(verdicts)
        found[switch] = [(each.metrics, each.series, each.findings) for each in verdicts.values()]
    assert found["0"] == found["1"]


def test_a_start_up_that_leaves_a_thread_is_not_shared(project):
    start_up = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
pool.submit(print).result()
"""
    project.write("pool.submit(print).result(5); train()", LOOP.replace(DATA, DATA + start_up))
    assert project.verdict().outcome == "passed"


@pytest.mark.parametrize(
    "before, after, most",
    [
        ("import argparse; argparse.ArgumentParser().parse_args(['--lr'])\n", "", 1),
        ("raise KeyError('path')\n", "", 3),
        ("", "raise KeyError('path')", 3),
    ],
)
def test_a_script_that_cannot_start_is_not_started_again_and_again(
    project, starts, tmp_path, before, after, most
):
    project.write(after, starts[0] + before + LOOP.replace(".cuda()\n", "\n"))
    report = ampcheck.check(script=str(project.source.path), writable=str(tmp_path))
    assert not report.passed and starts[1]() <= most
    assert {each.check for each in report.results if each.outcome == "error"} == {"runs"}

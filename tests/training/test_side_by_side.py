"""A narrow model's runs go side by side and give the same figures. So do a script's imports."""

import os
import sys
from unittest import mock

import pytest
from checking import write_model
from scripting import LOOP

import ampcheck
from ampcheck.executors import ahead, runner
from ampcheck.processes import launcher

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
NOTING = """
    import os

    def make_model():
        with open({log!r}, "a") as log:
            print(os.getpid(), file=log)
        if os.getpid() != {parent} and {dies}:
            os._exit(3)
        return nn.Sequential(nn.Linear(16, {width}), nn.Dropout(), nn.Linear({width}, 4))
"""


@pytest.fixture
def checked(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "WORTH_A_FORK", 0)

    def check(cores, width=32, dies=False):
        """The results, and how many processes built the model."""
        monkeypatch.setattr(ahead, "spare_cores", lambda: cores)
        (log := tmp_path / "log").write_text("")
        code = NOTING.format(log=str(log), parent=os.getpid(), dies=dies, width=width)
        report = ampcheck.check(
            write_model(tmp_path, code), profiles="cpu,t4,a100", checks="runs,parity", steps=4
        )
        assert report.passed, report
        results = [(result.id, result.outcome, result.metrics) for result in report.results]
        return results, len(set(log.read_text().split()))

    return check


def test_forked_runs_give_the_same_figures_and_one_that_dies_is_made_again(checked):
    results, processes = checked(cores=0)
    assert processes == 1
    assert checked(cores=2) == checked(cores=2, dies=True) == (results, 3)


def test_a_wide_model_keeps_the_cores_for_torchs_threads(checked):
    assert checked(cores=2, width=4096)[1] == 1


def test_a_scripts_servers_all_start_before_its_first_run_and_none_starts_twice(tmp_path):
    (script := tmp_path / "train.py").write_text(f"{LOOP}train()")
    server, started_by_run = launcher._Server, []

    def run(*args, original=launcher.Launcher.run, **kwargs):
        started_by_run.append(start.call_count)
        return original(*args, **kwargs)

    with (
        mock.patch.object(launcher, "_Server", side_effect=server) as start,
        mock.patch.object(launcher.Launcher, "run", run),
    ):
        report = ampcheck.check(script=script.as_posix(), profiles="cpu,t4,a100", checks="runs")
    assert report.passed, report
    assert started_by_run[0] == start.call_count == 2  # One for the CPU, and one for both GPUs.

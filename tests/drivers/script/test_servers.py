"""A script's servers import its libraries side by side."""

import sys
from unittest import mock

import pytest
from scripting import LOOP

import ampcheck
from ampcheck.drivers.processes import launcher

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")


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

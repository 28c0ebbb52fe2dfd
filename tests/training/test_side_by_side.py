"""A narrow model's runs go side by side, and give what they give one after another."""

import os
import sys

import pytest
from checking import write_model

import ampcheck
from ampcheck.executors import ahead, runner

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

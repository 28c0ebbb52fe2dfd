"""Whole runs give the same numbers with the fast paths on and off."""

import pytest
from checking import NUMERIC, write_model
from scripting import LOOP

import ampcheck
from ampcheck.drivers.script.trials import Trials
from ampcheck.hooks import fast_paths
from ampcheck.run.watch import plain_updates

ASKING = "import torch\nMAJOR = torch.cuda.get_device_capability()[0]\n"


def figures(report):
    assert report.passed, report
    return [(each.id, each.outcome, each.metrics, each.series) for each in report.results]


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or original(*args))
    return calls


@pytest.mark.parametrize(
    "optimizer", ["AdamW(model.parameters())", "SGD(model.parameters(), .1, .9)"]
)
def test_a_modules_figures_are_equal(tmp_path, monkeypatch, optimizer):
    path = write_model(tmp_path, f"make_optimizer = lambda model: torch.optim.{optimizer}")
    shortcuts, found = counted(monkeypatch, plain_updates, "_are_plain"), {}
    for switch in "01":
        monkeypatch.setenv(fast_paths.VARIABLE, switch)
        found[switch] = figures(ampcheck.check(path, profiles="cpu,a100", checks=NUMERIC, steps=6))
        assert bool(shortcuts) == (switch == "1")
    assert found["0"] == found["1"]


@pytest.mark.slow
def test_a_scripts_figures_are_equal_whether_or_not_gpus_share_its_runs(tmp_path, monkeypatch):
    (libraries := tmp_path / "site-packages").mkdir()
    (libraries / "bitsandbytes.py").write_text(ASKING)
    (libraries / "framework.py").write_text("import bitsandbytes")
    monkeypatch.syspath_prepend(libraries)
    (script := tmp_path / "train.py").write_text(f"import framework\n{LOOP}train()")
    settings = {"profiles": "t4,v100", "modes": "fp16", "checks": "runs,parity", "steps": 4}
    calls, found, launches = counted(monkeypatch, Trials, "launch"), {}, {}
    for switch in "01":
        monkeypatch.setenv(fast_paths.VARIABLE, switch)
        calls.clear()
        found[switch] = figures(ampcheck.check(script=script.as_posix(), **settings))
        launches[switch] = len(calls)
    assert found["0"] == found["1"]
    assert launches["1"] < launches["0"]

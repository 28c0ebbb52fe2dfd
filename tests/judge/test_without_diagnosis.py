"""Diagnosis adds text. With all of it switched off, or failing, every fault still fails."""

import inspect
import sys
from random import Random

import pytest
from checking import examine, write_model
from faulty import FAULTY, settings_of

import ampcheck.api.call  # noqa: F401  (It imports every module that uses diagnosis.)
from ampcheck.verdict import Finding

HARMLESS = Finding(code="near-ties", message="Nothing is wrong.", fix="", severity="info")


def failing(*args, **kwargs):
    raise RuntimeError("Diagnosis is broken.")


def excusing(*args, **kwargs):
    return HARMLESS


def replace_diagnosis(monkeypatch, stand_in):
    """Replaces every function of `diagnosis/`, under each name by which it was imported."""
    modules = [module for name, module in sys.modules.items() if name.startswith("ampcheck.")]
    count = 0
    for module in modules:
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and value.__module__.startswith("ampcheck.diagnosis."):
                monkeypatch.setattr(module, name, stand_in)
                count += 1
    assert count > 100


IN_CI = set(Random(1).sample(list(FAULTY), 16))


@pytest.mark.parametrize("stand_in", [failing, excusing])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.slow) for name in FAULTY]
)
def test_no_fault_passes(tmp_path, monkeypatch, name, stand_in):
    model = FAULTY[name]
    replace_diagnosis(monkeypatch, stand_in)
    verdict = examine(write_model(tmp_path, model.changes), model.mode, **settings_of(model))
    assert verdict[model.check].outcome == "failed", verdict[model.check].reason
    assert verdict[model.check].findings[0].severity == "error"

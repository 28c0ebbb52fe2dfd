"""On the CPU a step can both run and be estimated, which tests the estimator's method."""

from pathlib import Path

import pytest

from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import BASELINE, MODES
from ampcheck.performance.cost.memory import live_peak
from ampcheck.performance.tracing import Method, Tracer
from ampcheck.performance.workload import Workload

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["digits", "style_fixed"])
def test_measured_and_estimated_peaks_agree(example):
    source, cpu = ModuleSource(path=EXAMPLES / f"{example}.py"), find_profile("cpu")
    tracer = Tracer(Workload(source, Settings()), lambda text: None)
    for mode in BASELINE, MODES["bf16"]:
        traced = tracer.traced(cpu, mode)
        assert traced.method is not Method.REAL
        measured = live_peak(tracer.as_given(cpu, mode).trace)
        assert live_peak(traced.trace) == pytest.approx(measured, rel=0.05)

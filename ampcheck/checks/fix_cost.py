"""What a tried fix costs in speed."""

from dataclasses import replace

from ampcheck.cases.case import Case
from ampcheck.cases.settings import Settings
from ampcheck.cases.source import ModuleSource
from ampcheck.checks.costing import estimator_of
from ampcheck.compare.experiment import Runs
from ampcheck.errors import InputError
from ampcheck.hardware.modes import BASELINE
from ampcheck.measure.estimates import Estimator
from ampcheck.measure.tracing import StepFailed, Tracer
from ampcheck.measure.workload import Workload
from ampcheck.training.keep import keep_fp32


class _Repaired(Workload):
    def __init__(self, source: ModuleSource, settings: Settings, kept: tuple[str, ...]) -> None:
        super().__init__(source, settings)
        self._kept = kept

    def load(self) -> Case:
        case = super().load()
        return replace(case, make_model=lambda: keep_fp32(case.make_model(), *self._kept))


def cost_of_keeping(runs: Runs, kept: tuple[str, ...]) -> str:
    """A clause for the fix's sentence, or nothing where the cost model cannot tell."""
    source, profile, mode = runs.source, runs.target.profile, runs.target.mode
    if profile.is_cpu or not isinstance(source, ModuleSource):
        return ""
    repaired = runs.shared(
        ("estimator", kept),
        lambda: Estimator(Tracer(_Repaired(source, runs.settings, kept), runs.progress)),
    )
    # A step that raises has no time of its own to compare with.
    other, name = (BASELINE, "in FP32") if runs.mixed.crash else (mode, "without it")
    try:
        after = repaired.estimate(profile, mode).time.step_ms
        before = estimator_of(runs).estimate(profile, other).time.step_ms
    except (StepFailed, InputError):
        return ""
    return f", and a step takes an estimated {after / before:.2f} times as long as {name}"

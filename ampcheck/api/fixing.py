"""Finds the fewest modules that must stay in FP32, by testing the file that would be written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import inf

from ampcheck.api.accepting import judge
from ampcheck.checks import REGISTRY
from ampcheck.diagnosis.fix_file import fix_text
from ampcheck.diagnosis.repair import can_be_cured_in_fp32, outermost, widen
from ampcheck.errors import InputError
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.fp32_search import fewest_in_fp32
from ampcheck.run.plan import FixFile, Submodule
from ampcheck.run.record import Range, Run
from ampcheck.verdict import Verdict

Modules = tuple[Submodule, ...]
_WRAPPERS = ("_orig_mod", "_forward_module")
_ROUNDS = 100
"""The most search rounds. Most cost one short run, and a deep model may need one per layer."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The result of running the case with one set of modules in FP32."""

    modules: list[str]
    experiment: Experiment
    text: str
    """The source of the file that keeps these modules in FP32."""
    too_large: list[Range]
    """The 16-bit ops that come within the margin of overflow, earliest first."""
    failure: tuple[str, Verdict] | None
    """The first check that fails, and its verdict. Checks run only if `too_large` is empty."""

    @property
    def passes(self) -> bool:
        return not self.too_large and self.failure is None


class FixSearch:
    """The search behind `ampcheck fix`, for one case on one target.

        search = FixSearch(experiment, margin=4)
        if (trial := search.best()).passes:
            path.write_text(trial.text)

    `margin` is the factor by which every op that stays in 16 bits must be below overflow.
    """

    def __init__(self, experiment: Experiment, margin: float) -> None:
        self._experiment, self._margin = experiment, margin
        self.trial = cache(self._trial)
        self._latest: Modules = ()

    def best(self) -> Trial:
        """Returns the passing trial with the fewest modules, or the last trial if none passes."""
        if self.trial(()).passes:
            return self.trial(())
        kept = fewest_in_fp32(self._suspects, lambda kept: self.trial(kept).passes, rounds=_ROUNDS)
        return self.trial(kept or self._latest)

    def with_modules(self, names: list[str]) -> Trial:
        """Returns the trial that keeps exactly these modules in FP32."""
        return self.trial(tuple(map(Submodule, names)))

    def _trial(self, kept: Modules) -> Trial:
        names = [self._without_wrappers(name) for name in outermost(kept)]
        text = fix_text(names, self._experiment.target.mode, self._margin)
        experiment = (
            replace(self._experiment, in_fp32=(FixFile(text),)) if kept else self._experiment
        )
        too_large = list(self._too_large(experiment))
        failure = None if too_large else first_failure(experiment)
        return Trial(
            modules=names, experiment=experiment, text=text, too_large=too_large, failure=failure
        )

    def _without_wrappers(self, name: str) -> str:
        """Returns the name that a module has in the model as the user builds it."""
        parts = [part for part in name.split(".") if part not in _WRAPPERS]
        weights = (each.replace("_orig_mod.", "") for each in self._experiment.mixed.sizes)
        is_parallel = all(
            each.removeprefix("_forward_module.").startswith("module.") for each in weights
        )
        return ".".join(
            parts[1:] if is_parallel and parts[:1] == ["module"] and parts[1:] else parts
        )

    def _too_large(self, experiment: Experiment) -> Iterator[Range]:
        limit = experiment.target.mode.compute.largest / self._margin

        def first_step(seen: Range) -> float:
            # Code outside the submodules cannot be kept in FP32, and an infinity there may be
            # intended, as in a mask. The checks show whether it does any harm.
            sizes = {s: size for s, size in seen.largest.items() if size < inf or seen.site.module}
            return min((step for step, size in sizes.items() if size > limit), default=inf)

        for run in _watched_runs(experiment):
            yield from sorted(
                (each for each in run.ranges if first_step(each) < inf), key=first_step
            )

    def _suspects(self, kept: Modules) -> list[Submodule]:
        """Returns the next module to keep in FP32.

        It returns only one, because a module's FP32 output often fixes the ops that follow it.
        """
        self._latest, trial = kept, self.trial(kept)
        names = [each.site.module for each in trial.too_large]
        if trial.failure:
            names = [f.module for f in trial.failure[1].findings[:1] if can_be_cured_in_fp32(f)]
        modules = (widen(Submodule(name), kept) for name in names if name)
        return [module for module in modules if module][:1]


def _watched_runs(experiment: Experiment) -> Iterator[Run]:
    yield from experiment.mixed.ranks
    has_outputs = "compute_outputs" in experiment.runner.functions
    if has_outputs and experiment.trains and not experiment.mixed.is_broken:
        yield from experiment.inference.mixed.ranks


def first_failure(experiment: Experiment) -> tuple[str, Verdict] | None:
    """Returns the first numeric check that fails or errors, and its verdict. `runs` always runs."""
    for name, check in REGISTRY.items():
        is_wanted = name == "runs" or name in experiment.settings.checks
        if not (check.is_numeric and is_wanted) or check.why_not(experiment):
            continue
        judged = judge(check, experiment)
        if judged.verdict.is_red:
            return name, judged.verdict
        if name == "runs":
            if judged.experiment_for_dependents is None:
                raise InputError(f"The case cannot be checked completely. {judged.verdict.reason}")
            experiment = judged.experiment_for_dependents
    return None

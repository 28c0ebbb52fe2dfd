"""`TwoRevisions`, which makes a case's runs at two revisions start alike."""

from dataclasses import dataclass, replace
from functools import cached_property

from ampcheck.cases.revision import Change, Revision
from ampcheck.drivers.revisions import Revisions, revisions_of
from ampcheck.drivers.runner import Runner
from ampcheck.hardware.modes import FP32
from ampcheck.judge.losses import loss_rows
from ampcheck.judge.outputs import output_rows
from ampcheck.numerics.alignment import (
    ListImports,
    RecordStart,
    are_independent,
    differ_in_size,
    matched_names,
    same_start,
)
from ampcheck.numerics.comparison import Comparison
from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.versions import Versions
from ampcheck.run.plan import BEFORE_TRAINING, GivenWeights, Plan
from ampcheck.run.record import Run


@dataclass
class TwoRevisions:
    """One experiment's code, in the working tree and at a revision. Runs are made on demand."""

    experiment: Experiment
    revision: Revision

    @property
    def name(self) -> str:
        return self.revision.name

    @cached_property
    def _runners(self) -> Revisions:
        return revisions_of(self.experiment.runner, self.revision)

    @property
    def changes(self) -> list[Change]:
        return self._runners.changes

    @property
    def plan(self) -> Plan:
        """The plan of the compared steps in FP32."""
        steps = self.experiment.settings.steps
        return Plan(mode=FP32, steps=steps, infers=not self.experiment.trains)

    def plans(self) -> list[Plan]:
        """That plan, and another for the outputs of a model that is both trained and served."""
        is_served_too = self.experiment.trains and "compute_outputs" in self.new.runner.functions
        return [self.plan, *[replace(self.plan, infers=True)] * is_served_too]

    def _on(self, runner: Runner) -> Experiment:
        return Excerpt.of(self.experiment, runner, steps=self.plan.steps)

    @cached_property
    def new(self) -> Experiment:
        return self._on(self._runners.new)

    @cached_property
    def _old(self) -> Experiment:
        """The old code, with its own weights and random numbers."""
        return self._on(self._runners.old)

    @cached_property
    def plain_runs(self) -> tuple[Run, Run]:
        """The new code's run and the old code's."""
        for runner in self._runners.new, self._runners.old:
            runner.executor.prepare(self.experiment.target.profile)
        return self.new.run(self.plan, "FP32"), self._old.run(self.plan, f"FP32 at {self.name}")

    def require_old_code(self) -> None:
        """Raises `InputError` if some of the changed code does not come from the revision."""
        if self.changes:
            plan = replace(self.plan, steps=1, inspection=ListImports.from_step(0))
            imported = self._old.run(plan, f"imports at {self.name}").inspection
            self._runners.require_old_code(imported or set())

    @cached_property
    def _names(self) -> dict[str, str]:
        return matched_names(*self.plain_runs)

    def unmatched_weights(self) -> tuple[dict[str, str], dict[str, str]] | None:
        """Returns the weights in use that only the new code has, and those of the old code."""
        new, old = self.plain_runs
        only_new = _described(new, set(self._names.values()))
        only_old = _described(old, set(self._names))
        return (only_new, only_old) if only_new or only_old else None

    @cached_property
    def unaligned(self) -> Versions:
        """Both revisions, each with its own weights and random numbers."""
        return Versions(self.new, self._old, self._names, self.name)

    @cached_property
    def versions(self) -> Versions:
        """Both revisions, from the same start."""
        if self._start_alike:
            return self.unaligned
        old = self._old_given([pair for pair in self._other_starts if self._is_given(*pair)])
        return Versions(self.new, old, self._names, self.name)

    @cached_property
    def _start_alike(self) -> bool:
        """Whether the plain runs agree already. A script's start-up is then run only once."""
        new, old = self.plain_runs
        if not all(same_start(new, old, name, own) for own, name in self._names.items()):
            return False
        rows = (output_rows if self.plan.infers else loss_rows)(new, old, new)
        return all(row.error <= row.floor for row in rows)

    @cached_property
    def _recorded(self) -> Run:
        """The new code's run that saves its first weights and all its draws."""
        inspection = RecordStart.from_step(BEFORE_TRAINING)
        plan = replace(self.plan, inspection=inspection, snapshot_after=0)
        return self.new.run(plan, "set-up again")

    def _old_given(self, names: list[tuple[str, str]]) -> Experiment:
        """Returns the old code with the new code's draws, and these of its tensors."""
        run = self._recorded
        assert run.snapshot is not None, "The set-up failed when it was run again."
        weights = GivenWeights(path=run.snapshot, names=tuple(names))
        draws = tuple(rank.inspection.draws for rank in run.ranks)
        return replace(self._old, runner=self._runners.given(weights, draws))

    @cached_property
    def _drawn(self) -> Run:
        """The old code's first step with the new code's draws, and none of its weights."""
        plan = replace(self.plan, steps=1, inspection=RecordStart.from_step(BEFORE_TRAINING))
        return self._old_given([]).run(plan, f"set-up at {self.name}")

    @cached_property
    def _other_starts(self) -> list[tuple[str, str]]:
        """The old and the new name of each tensor that the same draws do not make the same."""
        if self._start_alike:
            return []
        pairs = ((own, name) for own, name in self._names.items() if own in self._drawn.start)
        return [(own, n) for own, n in pairs if not same_start(self._recorded, self._drawn, n, own)]

    def _is_another_sample(self, old_name: str, name: str) -> bool:
        new, old = self._recorded, self._drawn
        is_random = name in new.inspection.random_tensors
        was_random = old_name in old.inspection.random_tensors
        return is_random and was_random and are_independent(new, old, name, old_name)

    def _is_given(self, old_name: str, name: str) -> bool:
        """What is not trained is part of the code, as a mask is, unless it differs by chance."""
        is_trained = self._recorded.state[name].is_trained and not self.plan.infers
        return is_trained or self._is_another_sample(old_name, name)

    def initialised_otherwise(self) -> list[str]:
        """Returns the tensors that the old code is given, and that differ by more than chance."""
        return [
            name
            for own, name in self._other_starts
            if self._is_given(own, name)
            and (
                not self._is_another_sample(own, name)
                or differ_in_size(self._recorded, self._drawn, name, own)
            )
        ]

    def comparisons(self, plan: Plan) -> tuple[Comparison, Comparison]:
        """Returns each revision's comparison of the mode with FP32, in the steps of `plan`."""
        new, old = self.versions.new, self.versions.old
        return (new.inference, old.inference) if plan.infers else (new.comparison, old.comparison)


def _described(run: Run, matched: set[str]) -> dict[str, str]:
    """Describes each weight that has no match, by its name.

    One that gets no gradient needs no match: it is unused, or else the results will differ.
    """
    used = run.weights if run.plan.infers else run.peak_gradients
    return {name: f"{name} {list(run.state[name].shape)}" for name in used if name not in matched}

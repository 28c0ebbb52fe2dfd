"""Explains why two revisions differ: the first module that does, and the diff that ran there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ampcheck.cases.revision import Change
from ampcheck.diagnosis.hunks import Hunk, hunks_of, shown
from ampcheck.diagnosis.locate import finding
from ampcheck.hardware.modes import FP32
from ampcheck.hooks.sites import Site
from ampcheck.hooks.sketch import norm
from ampcheck.judge import floors
from ampcheck.judge.compare import CONTROL_MULTIPLE
from ampcheck.judge.table import Row
from ampcheck.numerics.layer_trace import Layers, ModuleCall, Place, TraceLayers
from ampcheck.numerics.versions import Versions
from ampcheck.run.distances import WHOLE, owner, relative
from ampcheck.run.observations import Kind
from ampcheck.run.plan import BEFORE_TRAINING, Plan, Recorded
from ampcheck.run.record import Run
from ampcheck.text import listed, percent
from ampcheck.verdict import Finding

_UNDO = "If the change was not meant to alter the numbers, undo it in these lines."
_IS_IDLE = re.compile(r"\s*($|#|(def|class|import|from|print|assert)\b)").match
_REARRANGED = (
    "If they were only rearranged, copy the old layer's weights into the new one and compare the "
    "two with ampcheck.assert_equivalent. Then accept this finding."
)


@dataclass
class Diff:
    """Finds which of the changes matter, by running both revisions again with `plan` traced."""

    versions: Versions
    changes: list[Change]
    plan: Plan

    def explain(self, faults: list[Row]) -> Finding:
        """Returns the finding for values that differ in FP32."""
        if located := self._by_outputs() or self._by_gradients(faults):
            return self._finding(*located)
        if self.plan.infers or any(row.is_at_equal_weights for row in faults):
            return self._finding(
                None, "Every module's output agrees, so look at the code after it."
            )
        name = faults[0].subject.name
        if all(row.subject.name in self._new_run.buffers for row in faults):
            return self._finding(owner(name), f"Only buffers differ, such as {name}.")
        return self._finding(
            None,
            "The first step's outputs and gradients agree, so look at the optimizer, the schedule, "
            "the later batches, and code that depends on the step.",
        )

    def explain_accuracy(self, cause: Finding) -> Finding:
        """Adds the diff to the finding that says where the new code loses precision."""
        found = self._finding(cause.module or None, cause.message)
        return replace(cause, code=found.code, message=found.message)

    def explain_weights(self, name: str, message: str) -> Finding:
        """Returns the finding for weights that cannot be matched, of which `name` is one."""
        return replace(self._finding(owner(owner(name)), message), fix=_REARRANGED)

    def _by_outputs(self) -> tuple[str | None, str] | None:
        # A refactor may change what passes between modules inside one whose output stays the same.
        wrong = (place for place in self._differing("output") if not self._is_made_up_for(place))
        if (first := next(wrong, None)) is None:
            return None
        message = f"The first output that differs is that of {self._told(first)}."
        at_fault: ModuleCall | None = first.call
        while at_fault is not None and self._differs(Place(at_fault, "input")):
            at_fault = self._new.callers[at_fault]
        if at_fault is None:
            return None, f"{message} The model's input differs already."
        if at_fault != first.call:
            message += f" It already gets another input from {_named(at_fault.module)}."
        return at_fault.module, message

    def _by_gradients(self, faults: list[Row]) -> tuple[str | None, str] | None:
        if any(row.kind is not Kind.GRADIENT and row.is_at_equal_weights for row in faults):
            return None
        names = [row.subject.name for row in faults if row.kind is Kind.GRADIENT]
        if not names:
            return None
        if first := next(self._differing("gradient"), None):
            # A module returns its last layer's result, so the code that uses it lies further out.
            caller = self._new.callers[first.call]
            message = (
                f"The first gradient that differs is that of the output of {self._told(first)}"
            )
            return caller.module if caller else None, f"The outputs agree. {message}."
        if len(set(names)) > max(len(self._new_run.first_gradients) / 2, 2):
            return None, "The backward pass agrees, so look at what clips or scales the gradients."
        name = next((each for each in names if each != WHOLE), WHOLE)
        message = f"The outputs agree, and the gradient of {name} differs."
        return owner(name) or None, message

    def _differing(self, what: str) -> Iterator[Place]:
        places = dict.fromkeys([*self._new.values, *self._old.values])
        return (place for place in places if place.what == what and self._differs(place))

    def _differs(self, place: Place) -> bool:
        error = _error(self._new, self._old, place)
        noise = _error(self._control, self._old, place) or 0.0
        return (error or 0.0) > max(floors.per_tensor_rtol(FP32), CONTROL_MULTIPLE * noise)

    def _is_made_up_for(self, place: Place) -> bool:
        call = self._new.callers[place.call]
        while call is not None:
            output = Place(call, "output")
            if _error(self._new, self._old, output) is not None and not self._differs(output):
                return True
            call = self._new.callers[call]
        return False

    def _told(self, place: Place) -> str:
        error = _error(self._new, self._old, place) or 0.0
        return f"{_named(place.call.module)}, by {percent(error)}"

    def _finding(self, module: str | None, message: str) -> Finding:
        """`module` is "" for the model's own code, and None for code outside the model."""
        ran = {hunk: owners for hunk in self._ranked_hunks() if (owners := self._owners_of(hunk))}
        own = [hunk for hunk, owners in ran.items() if module in owners]
        own += [hunk for hunk in ran if hunk not in own and _is_inside(ran[hunk], module)]
        others = [hunk for hunk in ran if hunk not in own]
        lines = self._old.lines, self._new.lines
        if own:
            where = "outside the model" if module is None else f"in {_named(module)}"
            message += f"\nThese changed lines ran {where}:\n{shown(own, *lines)}"
            if others:
                message += f"\nOthers ran at {listed([hunk.place for hunk in others], 6)}."
        elif others:
            others.sort(key=lambda hunk: None not in ran[hunk])  # Constants and configuration.
            message += f"\nThese changed lines ran:\n{shown(others, *lines)}"
        else:
            message += "\nNo changed line was seen to run. Look for a changed constant or data."
        site = Site(module=module)
        for hunk in (own or others)[:1]:
            seen = self._new.computing, self._new.lines
            used = (line for each in seen for file, line in hunk.new if (file, line) in each)
            site = replace(site, file=hunk.file, line=next(used, hunk.new_lines.start))
        return finding(self._new_run, "not-equivalent", site, message, _UNDO)

    def _ranked_hunks(self) -> list[Hunk]:
        """Puts first the hunks that compute with tensors, and last those that only define."""

        def rank(hunk: Hunk) -> tuple[bool, ...]:
            computes = not self._new.computing.isdisjoint(hunk.new)
            computed = not self._old.computing.isdisjoint(hunk.old)
            ran = sum(line in self._new.lines for line in hunk.new)
            return not computes, not computed, ran == 0, all(map(_IS_IDLE, hunk.added))

        return sorted(self._hunks, key=rank)

    def _owners_of(self, hunk: Hunk) -> set[str | None]:
        """Returns the modules in which the hunk ran, in either revision."""
        if not hunk.is_code:
            return {None} if hunk.file in self._new.files else set()
        owners = [self._new.lines.get(line, set()) for line in hunk.new]
        return set().union(*owners, *(self._old.lines.get(line, set()) for line in hunk.old))

    @cached_property
    def _hunks(self) -> list[Hunk]:
        return list(hunks_of(self.changes))

    def _traced(self, is_new: bool) -> Plan:
        lines = {line for hunk in self._hunks for line in (hunk.new if is_new else hunk.old)}
        given = Recorded(values={"lines": lines, "files": {hunk.file for hunk in self._hunks}})
        ranks = self.versions.new.settings.ranks
        return replace(
            self.plan, inspection=TraceLayers.from_step(BEFORE_TRAINING, (given,) * ranks)
        )

    @cached_property
    def _new_run(self) -> Run:
        return self.versions.new.run(self._traced(is_new=True), "tracing the changed lines")

    @property
    def _new(self) -> Layers:
        layers: Layers = self._new_run.inspection
        return layers

    @cached_property
    def _old(self) -> Layers:
        return self._of_old_code(self._traced(is_new=False))

    @cached_property
    def _control(self) -> Layers:
        plan = replace(self._traced(is_new=False), steps=1, perturbation=FP32.epsilon)
        return self._of_old_code(plan)

    def _of_old_code(self, plan: Plan) -> Layers:
        """Returns the old code's trace, with renamed modules under their new names."""
        layers: Layers = self.versions.old_run(plan).inspection or Layers()
        names: dict[str | None, str] = {}
        for old, new in self.versions.names.items():
            while (old := owner(old)) and (new := owner(new)):
                names.setdefault(old, new)
        values = {
            Place(ModuleCall(names.get(module, module), occurrence), what): each
            for ((module, occurrence), what), each in layers.values.items()
        }
        lines = {line: {names.get(m, m) for m in own} for line, own in layers.lines.items()}
        return replace(layers, values=values, lines=lines)


def _error(layers: Layers, expected: Layers, place: Place) -> float | None:
    """Returns None where the two cannot be compared. A gradient that one lacks is zero there."""
    own, wanted = layers.values.get(place), expected.values.get(place)
    if own is None or wanted is None:
        output = Place(place.call, "output")
        has_both = output in layers.values and output in expected.values
        return 1.0 if place.what == "gradient" and has_both and own is not wanted else None
    if own.shape != wanted.shape:
        return None
    return relative(norm(own - wanted), max(norm(own), norm(wanted)))


def _is_inside(owners: set[str | None], module: str | None) -> bool:
    return bool(module) and any((each or "").startswith(f"{module}.") for each in owners)


def _named(module: str) -> str:
    return f"module `{module}`" if module.isdigit() else module or "the model"

"""Decides which suspicious steps are worth repeating, and reports and saves the incidents."""

import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.detect import profile_of
from ampcheck.hardware.profile import Profile
from ampcheck.numerics.overflow_handling import LOWEST_USABLE_SCALE
from ampcheck.recorder import folder
from ampcheck.recorder.capture import Capture, Replayable, batch_of
from ampcheck.recorder.folder import Incident, Job, Scope, Writer
from ampcheck.recorder.investigation import (
    Cause,
    CuredByLowerScale,
    Step,
    collapsed_scale,
    non_finite_weight,
    repeat_step,
    unexplained,
)
from ampcheck.recorder.models import Models
from ampcheck.recorder.project import Project, imported_sources
from ampcheck.recorder.ranks import Meetings, local_world_size, rank_and_size
from ampcheck.recorder.repeat import Repeater
from ampcheck.recorder.saved import bytes_of
from ampcheck.recorder.tape import CannotRepeat
from ampcheck.recorder.undo import HoldsCollectives
from ampcheck.report.places import relative
from ampcheck.report.text import finding_text, printable
from ampcheck.verdict import Finding

MOST_INCIDENTS = 5
_FREE_REPEATS = 8
_STEPS_FOR_A_REPEAT = 500
"""Repeats that find nothing new are limited to eight, and one more for each 500 steps."""

_Capturing = Callable[[], Replayable | str]
_Outcome = tuple[Cause | None, _Capturing | None]


def tell(text: str) -> None:
    """Writes to standard error, which a job may have closed or redirected to a full disk."""
    rank, size = rank_and_size()
    with suppress(OSError, ValueError):
        speaker = f"ampcheck (rank {rank})" if size > 1 else "ampcheck"
        print(printable(f"{speaker}: {text}"), file=sys.stderr, flush=True)


def describe(finding: Finding, step: int, root: Path) -> str:
    lines = [*finding_text(finding, root).splitlines(), f"Fix: {finding.fix}"]
    return "\n  ".join([f"{finding.severity} {finding.code} at step {step}", *lines])


class Incidents:
    """Follows up the steps of one process, and keeps that process's part of the folder."""

    def __init__(self, path: Path, models: Models, project: Project) -> None:
        self.found: list[Incident] = []
        self.first_scalars: dict[str, dict[str, Any]] = {}
        self.device = torch.device("cpu")
        self._path, self._models = path, models
        self._root, self._command = project.root, project.command
        self._meetings = Meetings()
        self._holds_collectives = self._are_weights_non_finite = self._has_collapsed = False
        self._fruitless = 0
        self._trouble: dict[int, int] = {}
        """How bad each optimizer's last step was: 1 for its gradients, and 2 for its loss."""

    @cached_property
    def profile(self) -> Profile:
        is_gpu = self.device.type == "cuda"
        return profile_of(self.device.index or 0) if is_gpu else find_profile("cpu")

    @cached_property
    def writer(self) -> Writer:
        """It is made at the first step, when the process knows its rank and its device."""
        rank, size = rank_and_size()
        job = Job(
            command=self._command,
            device=self.device.type,
            profile=self.profile.name,
            capability=list(self.profile.capability),
            rank=rank,
            world_size=size,
            local_world_size=local_world_size(),
            torch=str(torch.__version__),
        )
        return Writer(self._path, job)

    def warn(self, finding: Finding, step: int) -> None:
        finding = self._portable(finding)
        tell(describe(finding, step, self._root))
        self.writer.note({"step": step, "warning": asdict(finding)}, is_essential=True)

    def follow_up(self, step: Step) -> Incident | None:
        """Returns the step's incident, if it has one that is new."""
        trouble = 2 if step.bad_passes else int(step.has_bad_gradients)
        is_worse = trouble > self._trouble.get(id(step.optimizer), 0)
        self._trouble[id(step.optimizer)] = trouble
        has_just_collapsed = False
        if step.scale is not None:
            is_collapsed = not step.scale >= LOWEST_USABLE_SCALE
            has_just_collapsed = is_collapsed and not self._has_collapsed
            self._has_collapsed |= is_collapsed
        # Once an update has put NaN into the weights, each later NaN is only its echo.
        is_echo = self._are_weights_non_finite and bool(trouble or step.has_bad_weights)
        self._are_weights_non_finite = is_echo or (step.has_bad_gradients and not step.is_skipped)
        if is_echo:
            return None
        incident = self._investigate(step, is_worse or has_just_collapsed) if trouble else None
        if (
            not incident
            and step.has_bad_weights
            and (cause := non_finite_weight(step, self._models))
        ):
            incident = self._report(step, cause, None)
        if has_just_collapsed and not self.found:  # After a fault, a collapse is its consequence.
            incident = self._report(step, collapsed_scale(step), None)
        return incident

    def _investigate(self, step: Step, is_new: bool) -> Incident | None:
        has_budget = self._fruitless < _FREE_REPEATS + step.number // _STEPS_FOR_A_REPEAT
        is_first = not self.found and (not step.may_be_routine or self._has_collapsed)
        is_wanted = is_new and (has_budget or is_first) and len(self.found) < MOST_INCIDENTS
        cause = capture = obstacle = None
        try:
            if is_wanted and not self._holds_collectives:
                cause, capture = self._repeat_alone(step)
            if self._holds_collectives:
                cause, capture = self._repeat_with_all_ranks(step, is_wanted)
        except CuredByLowerScale:
            self.writer.note({"step": step.number, "cured": True}, is_essential=True)
            return None
        except CannotRepeat as error:
            obstacle = str(error)
        if not is_wanted:
            return None
        if not step.may_be_routine and (cause is None or cause.came_with_an_input):
            cause = non_finite_weight(step, self._models) or cause
        if cause is None and not step.may_be_routine:
            if step.bad_passes or obstacle or rank_and_size()[1] == 1:
                cause = unexplained(step, obstacle)
            else:
                tell(
                    f"At step {step.number}, the gradients are not finite, although this rank's "
                    "loss is. If another rank's batch is the cause, that rank reports it."
                )
        incident = self._report(step, cause, capture) if cause else None
        self._fruitless += incident is None
        return incident

    def _repeat_alone(self, step: Step) -> _Outcome:
        repeater = Repeater(models=self._models, scale=step.scale_tensor)
        try:
            cause = repeat_step(step, repeater, self.profile)
        except HoldsCollectives:
            self._holds_collectives = True
            return None, None
        return cause, self._capture(cause, repeater, step).run if cause else None

    def _repeat_with_all_ranks(self, step: Step, is_wanted: bool) -> _Outcome:
        """Each rank runs every pass twice: to find the fault, and to copy what a replay needs.

        Nothing is written in between, since a rank with a full disk would leave the others waiting.
        """
        # A loss that a guard refused is known to one rank alone. After a collapse, every step is
        # skipped, and the ranks would meet in each.
        if step.optimizer is None or (self._has_collapsed and not is_wanted):
            raise HoldsCollectives
        calls = [len(each.tape.leading_to(each.slot)) for each in step.passes]
        if not self._meetings.agree(f"{step.number} {calls}", is_wanted and bool(step.bad_passes)):
            if step.bad_passes:
                raise HoldsCollectives
            raise CannotRepeat("it cannot repeat a backward pass that talks to other ranks")
        repeater = Repeater(models=self._models, scale=step.scale_tensor, with_all_ranks=True)
        if (cause := repeat_step(step, repeater, self.profile)) is None:
            for taped in step.passes:
                repeater.run(taped, None)
            return None, None
        captured = self._capture(cause, repeater, step).run()
        return cause, lambda: captured

    def _capture(self, cause: Cause, repeater: Repeater, step: Step) -> Capture:
        return Capture(
            cause=cause,
            repeater=repeater,
            passes=step.passes,
            first_scalars=self.first_scalars,
            device=self.device,
        )

    def _report(self, step: Step, cause: Cause, capture: _Capturing | None) -> Incident | None:
        incident = Incident(step=step.number, finding=self._portable(cause.finding))
        is_known = any(each.fault == incident.fault for each in self.found)
        if is_known or len(self.found) == MOST_INCIDENTS:
            return None
        self.found.append(incident)
        tell(describe(incident.finding, step.number, self._root))
        incident.sources = imported_sources(self._root)
        is_saved_already = folder.holds_fault(self._path, incident)
        if not is_saved_already:
            self._save(incident, cause, capture)
        if is_saved_already or incident.scope:
            shown = shlex.quote(relative(str(self._path), self._root))
            tell(f"The incident is saved. To run it again: ampcheck replay {shown}")
        return incident

    def _save(self, incident: Incident, cause: Cause, capture: _Capturing | None) -> None:
        writer = self.writer
        path = writer.begin(incident)
        if cause.taped and bytes_of(batch := batch_of(cause.taped)) <= writer.room():
            writer.add_tensors(path, incident, "batch.pt", batch)
        outcome = capture() if capture and cause.look else cause.obstacle
        if incident.finding.code == "scale-collapse" and incident.step == 0:
            outcome = Replayable(Scope(kind="scale"), {})
        if isinstance(outcome, Replayable) and bytes_of(outcome.data) > writer.room():
            outcome = "the folder had reached its limit of 2 GiB"
        if isinstance(outcome, Replayable):
            writer.add_tensors(path, incident, "replay.pt", outcome.data)
            incident.scope, incident.obstacle = outcome.scope, ""
        else:
            incident.obstacle = outcome
            tell(f"The incident is saved in {path}. It cannot be replayed, because {outcome}.")
        writer.update(path, incident)

    def _portable(self, finding: Finding) -> Finding:
        """With a path that holds in another copy of the project."""
        return replace(finding, file=finding.file and relative(finding.file, self._root))

"""Decides which steps are incidents, and saves and reports them."""

import shlex
import shutil
import sys
from collections import Counter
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
from ampcheck.recorder import folder, peers
from ampcheck.recorder.capture import Capture, Selection, batch_of
from ampcheck.recorder.folder import Incident, Job, Scope, Writer
from ampcheck.recorder.investigation import (
    Step,
    collapsed_scale,
    explain_spike,
    non_finite_weight,
    repeat_step,
    unexplained,
)
from ampcheck.recorder.peers import Notice, local_world_size, rank_and_size
from ampcheck.recorder.project import Project, imported_sources
from ampcheck.recorder.spikes import Spike
from ampcheck.recorder.tape import CannotRepeat, Pass
from ampcheck.recorder.taping import Taper
from ampcheck.report.places import relative
from ampcheck.report.text import finding_text, printable
from ampcheck.run.batches import tensors_of
from ampcheck.verdict import Finding

MOST_INCIDENTS = 5
MOST_SPIKES = 3
_MOST_INVESTIGATIONS = 12
"""A fault that recurs is saved once, but has to be looked at to be recognised."""
_ENDLESS_SKIPS = 64
"""A scaler that may lower its scale has collapsed long before this many skips in a row."""
_STEPS_OF_AN_AFTERMATH = 100
"""A spike this soon after an incident is taken to follow from it."""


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

    def __init__(self, path: Path, taper: Taper, project: Project) -> None:
        self.found: list[Incident] = []
        self.device = torch.device("cpu")
        self.capture = Capture(models=taper.models, root=project.root)
        self.stops_the_job = False
        self._path, self._taper, self._models = path, taper, taper.models
        self._root, self._command = project.root, project.command
        self._are_weights_ruined = self._has_collapsed = False
        self._investigations = 0
        self._skips = Counter[int]()
        """How many updates in a row each optimizer has skipped."""
        self._in_trouble: set[int] = set()
        """The optimizers that have had no healthy step since a fault."""
        self._latest_trouble = -_STEPS_OF_AN_AFTERMATH
        self._unserved: int | None = None
        """A skipped step, for which another rank may yet ask for this rank's weights."""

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

    def close(self) -> None:
        if "writer" in vars(self):  # A process that saw no step has written nothing.
            self.writer.close()

    @property
    def faults(self) -> list[Incident]:
        return [each for each in self.found if each.finding.severity == "error"]

    def warn(self, finding: Finding, step: int) -> None:
        finding = self._portable(finding)
        tell(describe(finding, step, self._root))
        self.writer.note({"step": step, "warning": asdict(finding)}, is_essential=True)

    def follow_up(self, step: Step) -> Incident | None:
        """Returns the step's fault, if it has one that does not just follow from an earlier one."""
        self.serve_other_ranks()
        has_just_collapsed = self._note_collapse(step)
        is_faulty = step.is_faulty or (step.is_skipped and has_just_collapsed)
        key = id(step.optimizer)
        is_new = is_faulty and key not in self._in_trouble
        if is_faulty:
            self._in_trouble.add(key)
            self._latest_trouble = step.number
        elif not step.is_skipped:
            self._in_trouble -= {key, id(None)}
        # Once an update has put NaN into the weights, each later NaN is only its echo.
        is_echo = self._are_weights_ruined and (
            is_faulty or step.is_skipped or step.has_bad_weights
        )
        self._are_weights_ruined = is_echo or (step.has_bad_gradients and not step.is_skipped)
        if step.is_skipped and rank_and_size()[1] > 1:
            self._expect_a_notice(step)
        if is_echo or (has_just_collapsed and self.faults):
            return None
        if (is_new or step.has_bad_weights) and (found := non_finite_weight(step, self._models)):
            self._are_weights_ruined = True
            obstacle = "the weight was not finite before that step began"
            return None if self.faults else self._report_only(step, found, obstacle, True)
        if has_just_collapsed and (step.number == 0 or not step.is_skipped or not step.passes):
            return self._report_only(step, collapsed_scale(step), _OVER_MANY_STEPS)
        return self._investigate(step) if is_new else None

    def _note_collapse(self, step: Step) -> bool:
        """Returns whether it has just become clear that the skips will not end."""
        key = id(step.optimizer)
        self._skips[key] = self._skips[key] + 1 if step.is_skipped else 0
        if step.scale is None or self._has_collapsed:
            return False
        is_at_its_lowest = step.is_skipped and step.scale <= step.lowest_scale
        is_endless = is_at_its_lowest or self._skips[key] >= _ENDLESS_SKIPS
        self._has_collapsed = is_endless or not step.scale >= LOWEST_USABLE_SCALE
        return self._has_collapsed

    def note_spike(self, step: Step, spike: Spike) -> None:
        is_aftermath = step.number < self._latest_trouble + _STEPS_OF_AN_AFTERMATH
        self._latest_trouble = step.number
        if is_aftermath or len(self.found) - len(self.faults) == MOST_SPIKES:
            return
        passes = step.passes
        if spike.what == "loss":
            passes = [step.passes[step.losses.index(max(step.losses))]]
        incident = Incident(step=step.number, finding=self._portable(explain_spike(step, spike)))
        self._save(self._begin(incident, passes), incident, step, passes, spike)
        self._announce(incident)

    # Faults

    def _investigate(self, step: Step) -> Incident | None:
        """Saves the step, and then repeats it on copies if that is safe."""
        self._investigations += 1
        if self._investigations > _MOST_INVESTIGATIONS or self._is_another_ranks(step):
            return None
        if not step.passes:
            return self._report_only(step, unexplained(step, _UNSEEN), _UNSEEN)
        passes = step.bad_passes[:1] or step.passes
        finding = unexplained(step, "the job ended before it had looked")
        incident = Incident(step=step.number, finding=self._portable(finding))
        path = self._begin(incident, passes)
        # Only a repeat shows which models a compiled function calls.
        is_hidden = any(call.is_compiled for each in passes for call in each.tape.calls)
        if not is_hidden:
            self._save(path, incident, step, passes)
        try:
            cause = repeat_step(step, passes, self._models, self.device, self.profile)
            obstacle = _NOT_REPRODUCED
        except CannotRepeat as error:
            cause, obstacle = None, str(error)
        if is_hidden:
            self._save(path, incident, step, passes)
        if cause is not None:
            finding = cause.finding
            if cause.draws and incident.scope and not incident.scope.is_partial:
                self._add_tensors(path, incident, "draws.pt", cause.draws)
        elif step.is_faulty:
            finding = unexplained(step, obstacle, can_be_replayed=incident.scope is not None)
        else:
            finding = collapsed_scale(step)
            if obstacle == _NOT_REPRODUCED:
                incident.scope, incident.obstacle = None, _OVER_MANY_STEPS
        incident.finding = self._portable(finding)
        return self._keep_if_new(path, incident)

    def _keep_if_new(self, path: Path, incident: Incident) -> Incident | None:
        is_known = any(each.fault == incident.fault for each in self.found)
        if is_known or len(self.faults) == MOST_INCIDENTS:
            shutil.rmtree(path)
            return None
        is_needed = incident.scope is not None and incident.scope.is_sharded
        if not is_needed and folder.holds_fault(self._path, incident, other_than=path):
            shutil.rmtree(path)
        else:
            self.writer.update(path, incident)
        self._announce(incident)
        if self.stops_the_job and is_needed:
            peers.wait_for_shards(path)
        return incident

    def _report_only(
        self, step: Step, finding: Finding, obstacle: str, is_in_weights: bool = False
    ) -> Incident | None:
        """For a fault that no single step's batch would show."""
        incident = Incident(step=step.number, finding=self._portable(finding), obstacle=obstacle)
        incident.is_in_weights = is_in_weights
        path = self._begin(incident, [])
        if finding.code == "scale-collapse" and step.number == 0:
            self._add_tensors(path, incident, "replay.pt", {})
            incident.scope, incident.obstacle = Scope(kind="scale"), ""
        return self._keep_if_new(path, incident)

    def _announce(self, incident: Incident) -> None:
        self.found.append(incident)
        tell(describe(incident.finding, incident.step, self._root))
        shown = shlex.quote(relative(str(self._path), self._root))
        if incident.scope:
            tell(f"The incident is saved. To run it again: ampcheck replay {shown}")
        else:
            tell(f"It is saved in {shown}. It cannot be replayed, because {incident.obstacle}.")

    # Saving

    def _begin(self, incident: Incident, passes: list[Pass]) -> Path:
        incident.sources = imported_sources(self._root)
        path = self.writer.begin(incident)
        if passes:
            self._add_tensors(path, incident, "batch.pt", batch_of(passes))
        return path

    def _save(
        self, path: Path, incident: Incident, step: Step, passes: list[Pass], spike: Any = None
    ) -> None:
        try:
            selection = self.capture.select(passes, self._taper.block_watch, spike is not None)
            if rank_and_size()[1] > 1:
                selection = self._tell_other_ranks(path, step, selection, spike is not None)
            scope, data = self.capture.replayable(step, selection, passes, spike)
            if not self._add_tensors(path, incident, "replay.pt", data):
                raise CannotRepeat("the folder had reached its limit of 2 GiB")
            incident.scope, incident.obstacle = scope, ""
        except CannotRepeat as error:
            incident.obstacle = str(error)
        self.writer.update(path, incident)

    def _add_tensors(self, path: Path, incident: Incident, name: str, data: Any) -> bool:
        if fits := _bytes_of(data) <= self.writer.room():
            self.writer.add_tensors(path, incident, name, data)
        return fits

    def _portable(self, finding: Finding) -> Finding:
        """With a path that holds in another copy of the project."""
        return replace(finding, file=finding.file and relative(finding.file, self._root))

    # Other ranks

    def _tell_other_ranks(
        self, path: Path, step: Step, selection: Selection, is_spike: bool
    ) -> Selection:
        sharded = self.capture.sharded(selection)
        if is_spike:  # The other ranks may have seen nothing, and are not waiting to help.
            return selection._replace(has_weights=False) if sharded else selection
        peers.announce(Notice(path, bool(step.bad_passes), sharded))
        self._unserved = step.number
        if not step.is_skipped:
            self.serve_other_ranks()
        return selection

    def _is_another_ranks(self, step: Step) -> bool:
        """Whether this rank has only got another's NaN, through the gradients' reduction."""
        if rank_and_size()[1] == 1 or step.bad_passes:
            return False
        notices = peers.notices(self.writer.path, step.number, peers.PATIENCE_SECONDS)
        self._serve(notices)
        if is_anothers := any(notice.has_bad_loss for notice in notices):
            tell(f"At step {step.number}, another rank's loss is not finite. That rank reports it.")
        return is_anothers

    def _expect_a_notice(self, step: Step) -> None:
        """A skip changes no weight, so it is soon enough to look at the next step."""
        self._unserved = step.number
        if self.stops_the_job:  # There will be no next step.
            self._serve(peers.notices(self.writer.path, step.number, peers.PATIENCE_SECONDS / 5))

    def serve_other_ranks(self) -> None:
        step, self._unserved = self._unserved, None
        if step is not None:
            self._serve(peers.notices(self.writer.path, step))

    def _serve(self, notices: list[Notice]) -> None:
        for notice in (each for each in notices if each.sharded):
            shard = self.capture.shard(notice.sharded)
            if _bytes_of(shard) <= self.writer.room():
                folder.add_shard(notice.path, self.writer.job.rank, shard)


_OVER_MANY_STEPS = "the scale fell over many steps, and not in one"
_UNSEEN = "it saw no forward and backward pass in that step"
_NOT_REPRODUCED = (
    "it came out finite when it was repeated, so it depends on something that the repeat lacks, "
    "such as a hook or a variable that changes during the step"
)


def _bytes_of(data: Any) -> int:
    tensors = {id(each): each for each in tensors_of(data)}
    return sum(each.numel() * each.element_size() for each in tensors.values())

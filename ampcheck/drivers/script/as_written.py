"""Runs a script once, with its own seeds and precision, and keeps count of what happens."""

import gc
import io
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from ampcheck.cases.source import ScriptSource
from ampcheck.drivers.sandbox.inside import ClosedSandbox
from ampcheck.drivers.script.checkpoint import Checkpoint, NearOverflow
from ampcheck.drivers.script.confinement import Confinement, first_error, shows_in
from ampcheck.drivers.script.launch import run_script
from ampcheck.drivers.script.measuring import MOST_SKIPS
from ampcheck.drivers.script.steps import Inputs, Steps
from ampcheck.hardware.modes import MODES
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import site_of_error
from ampcheck.integrations.training_loops import is_last_update
from ampcheck.performance.probe import Probe
from ampcheck.run.plan import Inspection, Plan
from ampcheck.run.record import NotFinite, Run, SiteKind
from ampcheck.run.refusals import Refusal
from ampcheck.run.watch.watcher import Watcher

INTERRUPTED, TIMED_OUT = 130, 124
_STEPS_WITH_RANGES = 30
_KEPT_UPDATES = 200


class _Enough(BaseException):
    """Stops the script. It is no `Exception`, so that `except Exception` lets it pass."""


class _Stuck(BaseException):
    pass


@dataclass(kw_only=True)
class Tally:
    """What happened in a script's one run. Of a long run, `run` holds only the first updates."""

    run: Run
    status: int = 0
    ending: str = "ran to its end"
    steps: int = 0
    skipped: list[int]
    overflows: int = 0
    not_finite: NotFinite | None = None
    probed: Any = None
    stopped_by: Refusal | None = None
    """The refusal that cut the training short."""


class AsWritten:
    """Runs a script for `ampcheck run`. Make and run it on the open device."""

    def __init__(
        self,
        source: ScriptSource,
        sandbox: ClosedSandbox | None,
        probe: Probe[Any],
        inspection: Inspection,
        most_steps: int | None,
        timeout: float | None,
        on_strained: Callable[[Run, list[NearOverflow]], None],
        finish: Callable[[Tally], NoReturn],
    ) -> None:
        """`on_strained` is called before the first step, with loaded tensors near overflow.

        `finish` reports and ends the process, if the sandbox cannot let the script go on.
        """
        self._source, self._finish, self._watching = source, finish, ExitStack()
        self._checkpoint, self._on_strained = Checkpoint(), on_strained
        self.probe, self.most_steps, self.timeout = probe, most_steps, timeout
        plan = Plan(
            mode=MODES["fp16"],
            steps=most_steps or _STEPS_WITH_RANGES,
            watch_ranges=True,
            inspection=inspection,
            has_reference=False,
            imposes_dtype=False,
        )
        self.watcher = Watcher(plan, 0, probe.device, Path())
        self.tally = Tally(run=self.watcher.run, skipped=[])
        self.steps, self._probing = Steps(may_begin_late=True), Patches()
        self.steps.on_begin, self.steps.on_end = self._begin, self._end_step
        self.steps.on_start = self._start_step
        self.steps.on_update = self._after_update
        self._is_probing = self._has_ended = False
        self._confinement = sandbox and Confinement(sandbox, self._end_at_once, infers=False)

    def run(self) -> Tally:
        with self._watching:
            self._watching.enter_context(self.watcher.watching())
            if self._confinement:
                self._confinement.last_lines.watch_for_a_model(self.watcher.state.patches)
                self._confinement.install(self.watcher.state.patches)
            self._checkpoint.install(self.watcher.state.patches)
            self.steps.install(self.watcher.state.patches)
            self._watching.enter_context(self._probing)
            self._run()
        return self._final_tally()

    def _end_at_once(self, error: BaseException | None) -> NoReturn:
        """Ends without unwinding, since `finally` blocks are last lines too."""
        with self._watching:
            self.tally.ending = "was stopped before its last lines"
            try:
                if error is not None:
                    self._note_ending(error)
            finally:
                self._note_end()
        self._finish(self._final_tally())

    def _note_end(self) -> None:
        self._expect_progress(0)
        self._has_ended = True
        self.steps.end_last()
        _flush_open_files()

    def _final_tally(self) -> Tally:
        run = self.watcher.run
        if any(region.enabled and region.dtype == "bfloat16" for region in run.regions):
            run.plan = replace(run.plan, mode=MODES["bf16"])
        run.plan = replace(run.plan, infers=not self.tally.steps)
        return self.tally

    def _run(self) -> None:
        try:
            self._expect_progress(self.timeout)
            run_script(self._source)
        except BaseException as error:
            self._note_ending(error)
        finally:
            self._note_end()

    def _note_ending(self, error: BaseException) -> None:
        tally = self.tally
        if isinstance(error, _Enough):
            tally.ending = "was stopped as asked"
            _end_waiting_children()
        elif isinstance(error, _Stuck):
            tally.status = TIMED_OUT
            tally.ending = f"made no update for {self.timeout:g} s, at {site_of_error(error)}"
            _end_waiting_children()
        elif isinstance(error, KeyboardInterrupt):
            tally.status, tally.ending = INTERRUPTED, "was interrupted"
        elif isinstance(error, SystemExit):
            self._note_exit(error.code)
        else:
            self._note_error(error, self._source)

    def _note_error(self, error: BaseException, source: ScriptSource) -> None:
        """Raises the script's own error again, for the watcher to record."""
        tally, confinement = self.tally, self._confinement
        cause = first_error(error) if self.steps.has_begun else error
        refusal = confinement and confinement.refusal_behind(cause)
        if confinement and refusal and confinement.is_late(cause):
            tally.ending = f"ran until a refusal in its last lines, at {site_of_error(cause)}"
            return
        _print_traceback(error, source)
        tally.status, tally.ending = 1, f"raised {type(cause).__name__}"
        if not refusal:
            raise cause
        if shows_in(cause, refusal):
            tally.ending, tally.stopped_by = "was cut short by a refusal", refusal
        else:
            tally.ending += ", which a refusal may have caused"

    def _note_exit(self, code: Any) -> None:
        if code is not None and not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
        if code:
            self.tally.status, self.tally.ending = code, f"exited with status {code}"

    def _expect_progress(self, seconds: float | None) -> None:
        def give_up(*_: Any) -> None:
            raise _Stuck

        if self.timeout and seconds is not None and hasattr(signal, "setitimer"):
            if not self.steps.has_begun:
                signal.signal(signal.SIGALRM, give_up)
            signal.setitimer(signal.ITIMER_REAL, seconds, seconds)

    def _begin(self, model: nn.Module, inputs: Inputs) -> Inputs:
        self.watcher.run.sites[SiteKind.MODEL_MADE] = self.steps.model_site
        self._on_strained(self.watcher.run, list(self._checkpoint.strained(model)))
        self.watcher.begin(model)
        self.probe.begin(model, self._probing)
        self._is_probing = True
        return inputs

    def _start_step(self) -> None:
        if self.tally.steps == self.most_steps:
            raise _Enough  # The script caught the first one.
        if self._confinement:
            self._confinement.note_step()
        if self._is_probing:
            self.probe.before_step()

    def _after_update(self) -> None:
        if self._confinement and is_last_update():
            self._confinement.pass_last_update()

    def _end_step(self) -> None:
        tally, run = self.tally, self.watcher.run
        if self._is_probing:
            tally.probed = self.probe.after_step(self.steps.was_skipped)
            if tally.probed is not None or tally.steps > MOST_SKIPS:
                self._is_probing = False
                self._probing.close()
        tally.overflows += any(u.overflowed for u in run.updates if u.step == tally.steps)
        tally.skipped += [tally.steps] * self.steps.was_skipped
        self.watcher.end_step()
        tally.steps += 1
        tally.not_finite = tally.not_finite or run.not_finite
        del run.updates[_KEPT_UPDATES:], run.scale_changes[_KEPT_UPDATES:-1]
        if not self._has_ended:
            self._expect_progress(self.timeout)
            if tally.steps == self.most_steps:
                if self._confinement:
                    self._confinement.pass_compared_steps()
                raise _Enough


def _end_waiting_children() -> None:
    """Python would wait at its exit for these, which wait for the script's last lines."""
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.terminate()


def _flush_open_files() -> None:
    """A script that is stopped has had no chance to close them."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError, RuntimeError):  # It is closed, or being written.
                candidate.flush()


def _print_traceback(error: BaseException, source: ScriptSource) -> None:
    """Prints the traceback from the script's first frame on, as Python would."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != str(source.path):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)

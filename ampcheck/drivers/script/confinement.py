"""Ties the sandbox to a script's progress: it closes the openings, and accounts for refusals."""

from collections.abc import Callable, Container

from ampcheck.drivers.sandbox.inside import ClosedSandbox
from ampcheck.drivers.script.last_lines import LastLines
from ampcheck.errors import InputError
from ampcheck.hooks.patching import Patches
from ampcheck.hooks.sites import site_of_error
from ampcheck.run.refusals import (
    Refusal,
    as_possible_causes,
    causes_of,
    comes_from_the_system,
    with_remedies,
)


class Confinement:
    """What every job does about the sandbox while its script runs.

    With default settings it changes nothing, since the sandbox is closed throughout. `network` and
    `writable` are open until the compared steps are over, and never in the script's last lines.
    """

    def __init__(
        self, sandbox: ClosedSandbox, end: Callable[[BaseException | None], object], infers: bool
    ) -> None:
        """`end` ends the run at once, as if the script had ended or raised that error."""
        self._sandbox, self._end = sandbox, end
        self.last_lines = LastLines(infers)
        self.loader_workers: Callable[[], Container[int]] = tuple
        self._is_closed = self._is_past_compared_steps = self._is_after_last_update = False
        self._leak: str | None = None
        sandbox.refuser.on_stuck = end

    def install(self, patches: Patches) -> None:
        if self._sandbox.policy.has_openings:
            self.last_lines.watch_for_a_model(patches)
        self.follow_lines(patches)

    def follow_lines(self, patches: Patches) -> None:
        """Installs only what a start-up needs, which ends before there is a model."""
        if self._sandbox.policy.has_openings:
            self.last_lines.call_first(patches, self._before_last_lines)

    def note_step(self) -> None:
        """Call it from inside each step."""
        self._sandbox.refuser.note_step()
        self.last_lines.note_step()
        self._is_after_last_update = False
        if self._is_closed and not self._is_past_compared_steps:  # A second loop has begun.
            self._is_closed = False
            self._sandbox.reopen()

    def pass_compared_steps(self) -> str | None:
        """Closes the openings for good. If something could still use them, it says what."""
        self._is_past_compared_steps = True
        return self._close()

    def pass_last_update(self) -> None:
        """Call it in a trainer's last update. The callbacks that follow are last lines too."""
        self._is_after_last_update = True
        self._close()

    def _close(self) -> str | None:
        if not self._is_closed:
            self._is_closed = True
            self._leak = self._sandbox.close_openings(self.loader_workers())
        return self._leak

    def _before_last_lines(self) -> None:
        if leak := self._close():
            self._sandbox.refuser.note("late", f"run its last lines, because {leak}")
            self._end(self.last_lines.error)

    def refusals(self) -> list[Refusal]:
        return self._sandbox.refusals()

    def is_late(self, error: BaseException) -> bool:
        """Whether the error came after the last step that was to be compared."""
        is_over = self._is_past_compared_steps or self._is_after_last_update
        return is_over or self.last_lines.have_raised(error)

    def refusal_behind(self, error: BaseException) -> Refusal | None:
        """Returns the refusal that has probably caused the error, if there is one."""
        is_cut = self._is_closed and self._sandbox.policy.network
        if is_cut and comes_from_the_system(error) and not self.refusals():
            self._sandbox.refuser.note("late", "keep its connections open")
        return refusal_behind(error, self._sandbox)


def refusal_behind(error: BaseException, sandbox: ClosedSandbox) -> Refusal | None:
    """Returns the refusal that shows in the error, or else one that may have caused it.

    The kernel's refusals have no line, and native code turns them into errors of its own. A
    connection that was cut fails only when it is next used.
    """
    if unseen := sandbox.note_unseen_file(error):
        return unseen
    refusals = sandbox.refusals() if comes_from_the_system(error) else []
    shown = [refusal for refusal in refusals if shows_in(error, refusal)]
    possible = [each for each in refusals if not each.site.file or each.subject == "late"]
    return next(reversed(shown or possible), None)


def shows_in(error: BaseException, refusal: Refusal) -> bool:
    """Whether the error comes from the refusal's line, or quotes it."""
    site = site_of_error(error)
    is_same_line = (refusal.site.file, refusal.site.line) == (site.file, site.line)
    return is_same_line or any(refusal.message in str(cause) for cause in causes_of(error))


def stopped_by(refusal: Refusal, error: BaseException) -> InputError:
    """Returns the error for a refusal that has cut the compared steps short."""
    site = site_of_error(error)
    seen = f"{type(error).__name__}: {error}".splitlines()[0]
    how = "" if refusal.message in seen else f", with {seen}"
    describe = with_remedies if shows_in(error, refusal) else as_possible_causes
    message = f"The script stopped at {site}{how}.\n{describe([refusal])}"
    return InputError(message).with_traceback(error.__traceback__)


def first_error(error: BaseException) -> BaseException:
    """Returns the error that a handler was dealing with when it was refused, or else this one.

    A script that reports its crashes, or uploads in a `finally` block, would otherwise hide them.
    """
    chain = list(causes_of(error))
    earlier = [each for each in chain if not comes_from_the_system(each)]
    # A client's own errors, such as an empty pool's, never pass through the user's code.
    return next((each for each in earlier if site_of_error(each).file), error)

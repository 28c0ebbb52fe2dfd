"""The errors that stop a check before it reaches a verdict, and helpers for their messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from tempfile import gettempdir


class InputError(Exception):
    """The user's input is invalid. The message is complete, so it is shown without a traceback."""


class NotRepeatable(InputError):
    """Two runs of a script get different data, so they cannot be compared."""


class NotTheCasesFault(Exception):
    """No verdict can be given, and the user's code is not the reason.

    Either ampcheck's own code failed, or the virtual GPU cannot simulate something.
    """


class CannotCheck(InputError, NotTheCasesFault):
    """No check can look at this script. The first one says why, and the others are skipped."""


class RunByAnEngine(Exception):
    """A step's time and memory are those of a library that the cost model does not know."""

    def __init__(self, engine: str) -> None:
        super().__init__(f"ampcheck has no time or memory figures for a step that {engine} runs.")


class OverBudget(Exception):
    """A run has used up the processor seconds of the `budget` setting."""


class ScriptExit(Exception):
    """The script called `sys.exit` or `os._exit` with a failure's status."""

    def __init__(self, code: object) -> None:
        self.exit_code = code if isinstance(code, int) else 1
        self.status = f"status {code}" if isinstance(code, int) else repr(code)
        super().__init__(f"The script exits with {self.status}.")


def own_fault(headline: str, traceback: str) -> str:
    """Returns the message for an exception that ampcheck's own code raised."""
    return (
        "ampcheck itself raised an exception while it checked this case. This is a bug in "
        f"ampcheck, not in your code: {headline}\n{traceback}"
    )


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the valid name that is most like `name`, ignoring case, or None if none is close."""
    by_lowercase = {option.lower(): option for option in valid}
    matches = get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def unknown(kind: str, name: str, valid: Iterable[str], where: str = "") -> InputError:
    """Returns the error for a name that is not in `valid`, with a suggestion and the choices."""
    options = list(valid)
    guess = nearest(name, options, cutoff=0.4)
    place = f" in {where}" if where else ""
    hint = f" Did you mean {guess!r}?" if guess else ""
    return InputError(f"Unknown {kind} {name!r}{place}.{hint} Choose from: {', '.join(options)}.")


def full_temporary_folder(error: str) -> str | None:
    """Returns a message for the user if this error means that the temporary folder is full."""
    # torch.save reports a failed write only as a stream error, without the cause.
    signs = "No space left|quota exceeded|unexpected pos|file write failed|iostream error"
    if not re.search(signs, error):
        return None
    return (
        f"The temporary folder {gettempdir()} is full, and ampcheck keeps batches and weights "
        f"there. Free some space, or point TMPDIR at a larger folder. ({error})"
    )

"""The errors that keep a check from a verdict, each told in one message."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from tempfile import gettempdir


class InputError(Exception):
    """Bad input. Its message is complete, so it is shown without a traceback."""


class NotTheCasesFault(Exception):
    """ampcheck's own code failed, or the virtual GPU lacks something. No verdict can be given."""


def own_fault(headline: str, traceback: str) -> str:
    """What to tell the user when ampcheck's own code has raised."""
    return (
        "ampcheck itself raised an exception while it checked this case. This is a bug in "
        f"ampcheck, not in your code: {headline}\n{traceback}"
    )


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lowercase = {option.lower(): option for option in valid}
    matches = get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def unknown(kind: str, name: str, valid: Iterable[str], where: str = "") -> InputError:
    """The error for a name that is not one of `valid`."""
    options = list(valid)
    guess = nearest(name, options, cutoff=0.4)
    place = f" in {where}" if where else ""
    hint = f" Did you mean {guess!r}?" if guess else ""
    return InputError(f"Unknown {kind} {name!r}{place}.{hint} Choose from: {', '.join(options)}.")


def full_temporary_folder(error: str) -> str | None:
    """What to tell the user, if this error's text shows that ampcheck's own files found no room."""
    # torch.save reports a write that failed only as an error of its stream.
    signs = "No space left|quota exceeded|unexpected pos|file write failed|iostream error"
    if not re.search(signs, error):
        return None
    return (
        f"The temporary folder {gettempdir()} is full, and ampcheck keeps batches and weights "
        f"there. Free some space, or point TMPDIR at a larger folder. ({error})"
    )

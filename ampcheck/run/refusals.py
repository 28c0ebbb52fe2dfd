"""What the sandbox kept a script from doing, as plain data and as messages."""

from collections.abc import Iterator, Sequence
from subprocess import SubprocessError
from typing import Literal, NamedTuple

from ampcheck.hooks.sites import Site

Subject = Literal["file", "network", "signal", "program", "late", "unseen"]
""""late" is a use of `network` or `writable` outside the time for which they are open.
"unseen" is a new file of the script's that native code or a subprocess looks for in vain."""

_OPEN_THE_NETWORK = "`network` (-o ampcheck_network=true, or --network)"
_REMEDIES: dict[Subject, str] = {
    "file": "Name the folder in the `writable` setting, or write the file with Python's open().",
    "network": (
        "A script may only read, with HTTP GET and HEAD. Give it arguments that leave this out, "
        f"or set {_OPEN_THE_NETWORK}."
    ),
    "signal": "No setting allows that. Give the script arguments that leave this out.",
    "program": (
        "This system cannot confine a subprocess. Give the script arguments that leave this out, "
        f"or set both `writable` and {_OPEN_THE_NETWORK}, which lets the subprocess do anything."
    ),
    "unseen": (
        "Only Python and a few libraries see the files that the script makes. Name the folder in "
        "the `writable` setting."
    ),
    "late": (
        "`network` and `writable` hold only for the start-up and the compared steps, up to the end "
        "of the training loop. Give the script arguments that leave this out."
    ),
}
_MOST_TOLD = 3


class Refusal(NamedTuple):
    """One thing that the script tried, and that the sandbox did not allow."""

    subject: Subject
    action: str
    """It follows "did not let the script", as in "change /data/best.pt"."""
    site: Site = Site()
    program: str | None = None
    """The name of the program that the kernel stopped, if Python did not get there first."""

    @property
    def message(self) -> str:
        """A sentence that leaves out the site."""
        who = "the script" if self.program is None else f"native code in `{self.program}`"
        return f"ampcheck did not let {who} {self.action}."

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.subject]

    def __str__(self) -> str:
        return f"{self.message[:-1]} ({self.site})." if self.site.file else self.message


def with_remedies(refusals: Sequence[Refusal]) -> str:
    """Describes the latest few refusals, one on each line, and says how to avoid them."""
    latest = refusals[-_MOST_TOLD:]
    return "\n".join([*map(str, latest), *dict.fromkeys(each.remedy for each in latest)])


def as_possible_causes(refusals: Sequence[Refusal]) -> str:
    return f"The cause may be a refusal that came before:\n{with_remedies(refusals)}"


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, then the one that it was raised from or in handling, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def comes_from_the_system(error: BaseException) -> bool:
    """Whether the error stems from a file, a connection or a subprocess, as a refusal does."""
    return any(isinstance(each, OSError | SubprocessError) for each in causes_of(error))

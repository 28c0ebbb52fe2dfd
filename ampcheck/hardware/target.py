"""`Target`, one cell in the matrix of profiles and modes."""

from dataclasses import dataclass

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Target:
    """A profile and a mode to check, such as `t4-fp16`, and whether the user named each of them."""

    profile: Profile
    mode: Mode
    profile_named: bool = True
    """False for the default simulated GPUs.

    On those, an estimate can fail a check only against a limit that the user set.
    """
    mode_named: bool = True

    @property
    def name(self) -> str:
        return f"{self.profile.name}-{self.mode.name}"

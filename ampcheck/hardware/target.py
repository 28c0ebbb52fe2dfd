"""One cell of the matrix: a profile and a mode."""

from dataclasses import dataclass

from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Target:
    """A profile and a mode, and whether the user chose them or got them by default."""

    profile: Profile
    mode: Mode
    profile_named: bool = True
    """False on the default simulated GPUs, where an estimate fails only a limit the user set."""
    mode_named: bool = True

    @property
    def name(self) -> str:
        return f"{self.profile.name}-{self.mode.name}"

"""Merges the settings from the ini file, the case and the command line, and derives targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ampcheck.cases.settings import Settings, combine
from ampcheck.hardware.modes import find_mode
from ampcheck.hardware.selection import select_profiles
from ampcheck.hardware.target import Target


@dataclass(frozen=True, kw_only=True)
class Layers:
    """The settings that come from outside a case.

    A case's own settings override `ini`, and `command_line` overrides both.
    """

    ini: Mapping[str, Any] = field(default_factory=dict)
    command_line: Mapping[str, Any] = field(default_factory=dict)
    require_gpu: bool = False
    gpu_index: int | None = None
    """The index of the GPU that a model passed to `ampcheck.check` is on."""

    def settings(self, own: Mapping[str, Any]) -> Settings:
        return combine(self.ini, own, self.command_line)

    def targets(self, settings: Settings) -> list[Target]:
        """Returns every combination of the settings' profiles and modes."""
        mode_named = settings.is_set("modes")
        profiles = select_profiles(settings.profiles, self.require_gpu, self.gpu_index)
        return [
            Target(
                profile=profile, mode=find_mode(mode), profile_named=named, mode_named=mode_named
            )
            for profile, named in profiles
            for mode in settings.modes
        ]

"""Turns the profile names that the user gave into the profiles to check."""

from collections.abc import Sequence
from dataclasses import replace

from ampcheck.errors import InputError
from ampcheck.hardware.catalog import all_profiles, find_profile
from ampcheck.hardware.detect import detect_gpu, why_no_gpu
from ampcheck.hardware.profile import Profile

DEFAULT_SIMULATED = ("gtx1080ti", "t4", "a100")


def select_profiles(
    names: Sequence[str] | None, require_gpu: bool = False, gpu_index: int | None = None
) -> list[tuple[Profile, bool]]:
    """Returns the profiles to check, without duplicates, as (profile, named) pairs.

    `named` is False only for the simulated GPUs that are added by default when the user names no
    profile and has no GPU.

    `gpu_index` is the card that the user's objects are on. That card becomes the detected GPU, and
    simulated GPUs take its index, so that `cuda:2` in the user's code keeps its meaning.
    """
    gpu = detect_gpu(gpu_index)
    if require_gpu and gpu is None:
        raise InputError(f"A GPU is required, and none is usable: {why_no_gpu()}")
    parts = [part.strip() for name in names or () for part in name.split(",") if part.strip()]
    if not parts and gpu is None:
        simulated = [(find_profile(name), False) for name in DEFAULT_SIMULATED]
        return [(find_profile("cpu"), True), *simulated]
    chosen: dict[str, Profile] = {}
    for part in parts or ["detected"]:
        for profile in _expand(part, gpu):
            if gpu_index and not profile.real:
                profile = replace(profile, device_index=gpu_index)
            if chosen.setdefault(profile.name, profile) != profile:
                raise InputError(
                    f"Two profiles are called {profile.name!r}. Rename one of the files."
                )
    return [(profile, True) for profile in chosen.values()]


def _expand(name: str, gpu: Profile | None) -> list[Profile]:
    if name.lower() == "detected" or (gpu and name == gpu.name):
        return [gpu or find_profile("cpu")]
    built_in = all_profiles()
    found = built_in if name.lower() == "all" else [find_profile(name)]
    if gpu is None:
        return found
    # A profile that names this machine's GPU runs on that GPU instead of being simulated.
    found = [
        gpu if profile.name == gpu.name and profile in built_in else profile for profile in found
    ]
    return [*found, gpu] if name.lower() == "all" else found

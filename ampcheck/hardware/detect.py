"""Detects this machine's GPU and builds its profile from the public queries of `torch.cuda`."""

import re
import warnings
from dataclasses import replace
from typing import Any

from ampcheck.hardware.catalog import all_profiles, spelling
from ampcheck.hardware.derive import derive_profile
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.visibility import listed_cards, put_freest_first


def detect_gpu(index: int | None = None) -> Profile | None:
    """Returns the profile of a usable GPU in this machine, or None if there is none.

    The GPU with the given index is chosen if it is usable, and otherwise the one with the most free
    memory.
    """
    usable, _ = _survey()
    if not usable:
        return None
    return max(usable, key=lambda profile: (profile.device_index == index, usable[profile]))


def why_no_gpu() -> str:
    """Explains why `detect_gpu` finds no GPU. Returns an empty string if it finds one."""
    usable, problems = _survey()
    return "" if usable else " ".join(problems)


def _survey() -> tuple[dict[Profile, int], list[str]]:
    """Returns each usable GPU with its free bytes, and messages on why others are unusable.

    With a broken driver or card, torch warns and raises exceptions of many types. All are caught,
    so that they cannot stop a check that uses another card or needs no GPU.
    """
    import torch

    put_freest_first()
    usable, problems, count = {}, [], 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        except Exception as error:
            problems.append(str(error))
        for index in range(count):
            try:
                if getattr(torch.cuda.get_device_properties(index), "is_virtual", False):
                    return {}, ["This code is running on a virtual GPU, which hides the real ones."]
                _require_kernels(index)
                usable[profile_of(index)] = _free_bytes(index)
            except Exception as error:
                problems.append(f"GPU {index} cannot be used: {error}")
    if count:
        return usable, problems
    if not problems and torch.version.cuda is None and torch.version.hip is None:
        return {}, [f"torch {torch.__version__} is built without CUDA."]
    warned = (str(warning.message) for warning in caught)
    return {}, ["torch finds no CUDA device or driver.", *problems, *warned]


def profile_of(index: int) -> Profile:
    """The profile of one GPU. It makes no CUDA context on any other."""
    import torch

    card = torch.cuda.get_device_properties(index)
    capability = torch.cuda.get_device_capability(index)
    if torch.version.hip:
        return _rocm_profile(card, capability, index)
    profile = _known_profile(card, capability) or derive_profile(card, capability)
    return replace(
        profile,
        device_name=card.name,
        memory_bytes=card.total_memory,
        usable_memory=1.0,
        cudnn=_cudnn_version() or profile.cudnn,
        real=True,
        device_index=index,
    )


def _free_bytes(index: int) -> int:
    """Returns the GPU's free memory in bytes.

    nvidia-smi is preferred, because asking torch creates a CUDA context on that GPU.
    """
    import torch

    uuid = f"GPU-{getattr(torch.cuda.get_device_properties(index), 'uuid', '')}"
    listed = [card.free_bytes for card in listed_cards() if card.uuid == uuid]
    return listed[0] if listed else torch.cuda.mem_get_info(index)[0]


def _require_kernels(index: int) -> None:
    import torch

    capability = torch.cuda.get_device_capability(index)
    built = torch.cuda.get_arch_list()
    if built and not any(_runs_on(architecture, capability) for architecture in built):
        raise RuntimeError(
            f"the {torch.cuda.get_device_properties(index).name} has compute capability "
            f"{capability[0]}.{capability[1]}, and torch {torch.__version__} is built for "
            f"{', '.join(built)}. Install a build of torch that includes it."
        )


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Whether code built for an architecture such as "sm_86" runs on this compute capability.

    Machine code runs only within its major version, while PTX compiles for any later card.
    """
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture)
    if not match:
        return True
    built = (int(match[2]), int(match[3]))
    return built <= capability and (match[1] == "compute" or built[0] == capability[0])


def _rocm_profile(card: Any, capability: tuple[int, int], index: int) -> Profile:
    """Returns the profile of an AMD card.

    It has no throughput figures. torch reports a compute capability for the card, but that number
    does not correspond to an NVIDIA generation from which they could be derived.
    """
    return Profile(
        name=spelling(card.name) or "rocm",
        device_name=card.name,
        capability=capability,
        memory_bytes=card.total_memory,
        multiprocessors=card.multi_processor_count,
        cudnn=(0, 0, 0),
        sources=("The card's properties",),
        real=True,
        device_index=index,
        rocm_architecture=card.gcnArchName.partition(":")[0],
    )


def _known_profile(card: Any, capability: tuple[int, int]) -> Profile | None:
    for profile in all_profiles():
        same_chip = (profile.capability, profile.multiprocessors) == (
            capability,
            card.multi_processor_count,
        )
        if same_chip and spelling(profile.device_name) == spelling(card.name):
            return profile
    return None


def _cudnn_version() -> tuple[int, int, int] | None:
    """Returns the cuDNN version, or None if torch cannot report it.

    torch raises an error here if any visible card is too old for its cuDNN.
    """
    import torch

    try:
        number = torch.backends.cudnn.version() or 0
    except Exception:
        return None
    # cuDNN reports version 8.9.2 as 8902, and 9.10.2 as 91002.
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return major, rest // 100, rest % 100

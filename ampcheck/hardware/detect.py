"""Finds the GPU at hand, and describes it by the public queries of `torch.cuda`."""

import re
import warnings
from dataclasses import replace
from typing import Any

from ampcheck.hardware.catalog import all_profiles, spelling
from ampcheck.hardware.derive import derive_profile
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.visibility import listed_cards, put_freest_first


def detect_gpu(index: int | None = None) -> Profile | None:
    """The GPU of this index if it is usable, and else the usable one with most free memory."""
    usable, _ = _survey()
    if not usable:
        return None
    return max(usable, key=lambda profile: (profile.device_index == index, usable[profile]))


def why_no_gpu() -> str:
    """Why `detect_gpu` finds none; empty where it finds one."""
    usable, problems = _survey()
    return "" if usable else " ".join(problems)


def _survey() -> tuple[dict[Profile, int], list[str]]:
    """Each usable GPU with its free bytes, and what is wrong with the others.

    A broken driver or card makes torch raise exceptions of many types, and warn. None of that may
    stop a check that needs another card, or none.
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
                _require_kernels(index)
                usable[_profile_of(index)] = _free_bytes(index)
            except Exception as error:
                problems.append(f"GPU {index} cannot be used: {error}")
    if count:
        return usable, problems
    if not problems and torch.version.cuda is None and torch.version.hip is None:
        return {}, [f"torch {torch.__version__} is built without CUDA."]
    warned = (str(warning.message) for warning in caught)
    return {}, ["torch finds no CUDA device or driver.", *problems, *warned]


def _profile_of(index: int) -> Profile:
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
    """Asking torch makes a context on that GPU, so it is asked only if nvidia-smi cannot tell."""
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
    """Machine code runs within its major version; PTX compiles for any later card."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture)
    if not match:
        return True
    built = (int(match[2]), int(match[3]))
    return built <= capability and (match[1] == "compute" or built[0] == capability[0])


def _rocm_profile(card: Any, capability: tuple[int, int], index: int) -> Profile:
    """It has no rates: torch gives an AMD card a capability, but not one of NVIDIA's."""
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
    """None where torch refuses to say, as it does if any visible card is too old for its cuDNN."""
    import torch

    try:
        number = torch.backends.cudnn.version() or 0
    except Exception:
        return None
    # cuDNN 8.9.2 calls itself 8902, and 9.10.2 calls itself 91002.
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return major, rest // 100, rest % 100

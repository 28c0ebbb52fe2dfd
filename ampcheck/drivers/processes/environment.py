"""The environment variables that give a worker its devices, and keep its runs alike."""

import os

import torch

from ampcheck.hardware.profile import Profile

_LOOPBACK = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"


def device_environment(profile: Profile, gpus: int) -> dict[str, str]:
    loopback = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(visible_gpus(profile)[:gpus]),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # The usual check spoils CUDA for a fork.
        "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
        **(loopback if os.name == "posix" else {}),
    }


def visible_gpus(profile: Profile) -> list[str]:
    """Lists the GPUs for a worker. The profile's comes first, since "cuda" means that one."""
    if profile.is_cpu or not profile.real:
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(torch.cuda.device_count())))
    return [names.pop(profile.device_index), *names]

"""Opens the device of a profile. Everything after this is the same for real and virtual ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ampcheck.hardware.profile import Profile
from ampcheck.virtual.gpu import virtual_gpu


@contextmanager
def open_device(profile: Profile, count: int = 1) -> Iterator[torch.device]:
    if profile.is_cpu:
        yield torch.device("cpu")
    elif profile.real:
        with torch.cuda.device(profile.device_index):
            yield torch.device("cuda", profile.device_index)
    else:
        with virtual_gpu(profile, count):
            yield torch.device("cuda", 0)

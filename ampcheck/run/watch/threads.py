"""Watches forward passes in other threads, which do not inherit autocast's state."""

import threading
from typing import Any

import torch
from torch import nn

from ampcheck.hooks.ops import in_backward
from ampcheck.hooks.patching import Patches
from ampcheck.run.precision import Regions
from ampcheck.run.record import SiteKind
from ampcheck.run.watch.state import RunState


def install(state: RunState, regions: Regions, patches: Patches) -> None:
    """Counts forward passes, and records any that lose autocast by running in another thread."""
    device_type = state.device.type
    first: list[int] = []  # The first module to be called is taken to be the model.
    starts: dict[threading.Thread, Any] = {}

    def start(original: Any, thread: threading.Thread) -> None:
        starts[thread] = state.site()
        is_replica = getattr(getattr(thread, "_target", None), "__module__", "") == _REPLICAS
        original(thread)
        if is_replica:
            # Run replicas one at a time, so they draw random numbers in a fixed order.
            thread.join()

    def before_forward(module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == regions.main_thread:
            if state.has_begun:
                state.note(SiteKind.FORWARD)
                first[:] = first or [id(module)]
                if first == [id(module)] and not in_backward():
                    state.run.passes["forward", state.step] += 1
        elif regions.main_thread_is_inside and next(module.children(), None) is None:
            stack = regions.open.get(threading.get_ident())
            site = starts.get(threading.current_thread()) or state.site()
            if not stack:
                state.run.sites.setdefault(SiteKind.THREAD_WITHOUT_AUTOCAST, site)
            elif stack[-1] and torch.get_autocast_dtype(device_type) != regions.main_dtype:
                state.run.sites.setdefault(SiteKind.THREAD_IN_ANOTHER_DTYPE, site)

    patches.wrap(threading.Thread, "start", start)
    patches.enter_context(nn.modules.module.register_module_forward_pre_hook(before_forward))


_REPLICAS = nn.parallel.parallel_apply.__module__

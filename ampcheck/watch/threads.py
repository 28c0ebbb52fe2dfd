"""Forward passes in other threads, where autocast's state does not follow by itself."""

import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ampcheck.instrument.patching import Patches
from ampcheck.training.precision import Regions, dtype_of

if TYPE_CHECKING:
    from ampcheck.watch.watcher import Watcher


def install(watcher: "Watcher", regions: Regions, patches: Patches) -> None:
    device_type, mode = watcher.device.type, watcher.plan.mode
    starts: dict[threading.Thread, Any] = {}

    def start(original: Any, thread: threading.Thread) -> None:
        starts[thread] = watcher.site()
        is_replica = getattr(getattr(thread, "_target", None), "__module__", "") == _REPLICAS
        original(thread)
        if is_replica:
            thread.join()  # One at a time, so that they draw random numbers in a fixed order.

    def before_forward(module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == regions.main_thread:
            if watcher.has_begun:
                watcher.note("forward")
        elif regions.main_thread_is_inside and next(module.children(), None) is None:
            stack = regions.open.get(threading.get_ident())
            site = starts.get(threading.current_thread()) or watcher.site()
            if not stack:
                watcher.run.sites.setdefault("thread without autocast", site)
            elif stack[-1] and torch.get_autocast_dtype(device_type) != dtype_of(mode):
                watcher.run.sites.setdefault("thread in another dtype", site)

    patches.wrap(threading.Thread, "start", start)
    patches.enter_context(nn.modules.module.register_module_forward_pre_hook(before_forward))


_REPLICAS = nn.parallel.parallel_apply.__module__

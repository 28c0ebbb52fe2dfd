"""Counts the memory that tensors take on a virtual GPU, and reports it as torch's allocator does.

Only live tensors are counted. CUDA's allocator also rounds sizes up and keeps freed blocks, and
its libraries need workspaces. The `memory` check estimates those.
"""

import math
import re
from functools import cache
from typing import Any, NoReturn

import torch

from ampcheck.hooks.ops import Op, argument_names, by_name, is_view, mutates, tensors_in

_GIB = 2**30
_EVENT_COUNTS = "num_alloc_retries num_sync_all_streams num_oom_rejections"


class Gauge:
    """An amount that rises and falls, with the four figures that `memory_stats` gives for it."""

    def __init__(self) -> None:
        self.current = self.peak = self.allocated = self.freed = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


class Memory:
    """The memory of one virtual GPU."""

    def __init__(self) -> None:
        self.bytes, self.blocks = Gauge(), Gauge()
        self.fraction = 1.0
        """The share of the card that `torch.cuda.set_per_process_memory_fraction` allows."""
        self._failures = 0

    def reset_peaks(self) -> None:
        for gauge in self.bytes, self.blocks:
            gauge.peak = gauge.current

    def reset_totals(self) -> None:
        self._failures = 0
        for gauge in self.bytes, self.blocks:
            gauge.allocated = gauge.freed = 0

    def refuse(self, size: int, index: int, capacity: float) -> NoReturn:
        """Raises CUDA's out-of-memory error. Libraries recognise it by its first words."""
        self._failures += 1
        free = max(0, capacity * self.fraction - self.bytes.current)
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size / _GIB:.2f} GiB. Virtual GPU {index} has "
            f"a total capacity of {capacity / _GIB:.2f} GiB of which {free / _GIB:.2f} GiB is free."
        ) from None

    def statistics(self) -> dict[str, Any]:
        """The result of `torch.cuda.memory_stats_as_nested_dict`, from which torch derives its
        other memory queries. Each tensor counts as one segment of the large pool."""
        unused = Gauge()
        gauges = {
            **dict.fromkeys(["allocation", "segment", "active"], self.blocks),
            **dict.fromkeys(["allocated_bytes", "reserved_bytes"], self.bytes),
            **dict.fromkeys(["active_bytes", "requested_bytes"], self.bytes),
            **dict.fromkeys(["inactive_split", "inactive_split_bytes"], unused),
        }
        return {
            **{name: _by_pool(gauge) for name, gauge in gauges.items()},
            **dict.fromkeys(_EVENT_COUNTS.split(), 0),
            "num_ooms": self._failures,
            "num_device_alloc": self.blocks.allocated,
            "num_device_free": self.blocks.freed,
            "max_split_size": -1,
            "oversize_allocations": dict(vars(unused)),
            "oversize_segments": dict(vars(unused)),
        }


def _by_pool(gauge: Gauge) -> dict[str, dict[str, int]]:
    return {"all": dict(vars(gauge)), "large_pool": dict(vars(gauge)), "small_pool": vars(Gauge())}


@cache
def _is_factory(op: Op) -> bool:
    return {"size", "dtype", "pin_memory"} <= set(argument_names(op)) and not (
        is_view(op) or mutates(op) or "sparse" in op.__name__
    )


def bytes_requested(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The size of the tensor that a factory such as `zeros` is about to make. 0 for other ops."""
    if not _is_factory(op):
        return 0
    inherited = next((tensor.dtype for tensor in tensors_in(args)), torch.get_default_dtype())
    dtype = kwargs.get("dtype") or inherited
    return int(math.prod(by_name(op, args, kwargs)["size"]) * dtype.itemsize)


def bytes_refused_by_host(error: RuntimeError) -> int | None:
    """The size of the allocation, if this is the CPU allocator's out-of-memory error."""
    found = re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", str(error))
    return int(found[1]) if found else None

"""Estimates a step's memory by replaying its allocations and frees in the allocator model."""

from dataclasses import dataclass
from typing import NamedTuple

from ampcheck.hardware.modes import BASELINE, Mode
from ampcheck.hardware.profile import Profile
from ampcheck.performance.cost.allocator import MIB, Allocator, Piece
from ampcheck.performance.cost.pricing import Pricer
from ampcheck.performance.cost.ranks import ALONE, Ranks
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.scaling import ScalableTrace
from ampcheck.performance.cost.trace import Role, Trace

LARGEST_BATCH = 2**30
FRAGMENTATION = 0.05
"""The fraction of a full GPU lost to gaps in segments that the allocator cannot release."""
_LEAST_ERROR = 0.03
"""The smallest relative error to report.

Every recorded peak is within 2%, but a model with other ops may have a copy or workspace that the
trace lacks.
"""
_COMPILED_ERROR = 0.10
"""The relative error for compiled steps.

The five recorded peaks are within 6%, but the rules in `compiled/` were written from them.
"""
_DOUBTFUL = 0.3
"""The relative error of memory that a library reserves: cuDNN's workspace, an RNN's reserve space
and a rank's communication buffers.
"""


@dataclass(frozen=True, kw_only=True)
class StepMemory:
    """The estimated memory use of one step."""

    peak_mib: float
    """The peak that `torch.cuda.max_memory_allocated` would report."""
    device_mib: float
    """The peak that nvidia-smi would show, including the allocator's cache and the CUDA context."""
    needed_mib: float
    """The least memory in which the step can run, with no cache and no cuDNN workspace."""
    error: float = _LEAST_ERROR
    """The relative error of `peak_mib`. Nine in ten real peaks should lie within it."""


class Split(NamedTuple):
    """A step's memory by purpose, in bytes. The parts peak at different times in the step."""

    weights: int
    """Includes autocast's 16-bit copies, or the layers that FSDP gathers."""
    gradients: int
    """Includes DDP's buckets."""
    optimizer: int
    """The optimizer's state, without the temporary tensors of an update."""
    activations: int


def step_memory(trace: Trace, profile: Profile, mode: Mode, ranks: Ranks = ALONE) -> StepMemory:
    """Estimates the step's memory on this device. With several ranks, it is that of one rank."""
    sizes = ranks.own_sizes(trace, [block.bytes for block in trace.blocks])
    buffers = ranks.buffer_bytes(trace, mode)
    live = live_peak(trace, sizes) + buffers
    if profile.is_cpu:
        return StepMemory(peak_mib=live / MIB, device_mib=live / MIB, needed_mib=live / MIB)
    context, workspaces = context_bytes(profile), _workspaces(trace, profile, mode)
    allocator = Allocator(capacity_bytes(profile) - context)
    if buffers:
        allocator.allocate(buffers)
    for _ in "forward", "backward":  # Each pass has a thread, and so a cuBLAS handle, of its own.
        allocator.allocate(_cublas_workspace(profile))
    pieces: dict[int, Piece] = {}
    for position, event in enumerate(trace.events):
        if position == trace.steady_event:
            allocator.peak_allocated = allocator.allocated
        if event < 0:
            allocator.free(pieces.pop(~event))
            continue
        pieces[event] = allocator.allocate(sizes[event])
        if workspace := workspaces.get(trace.blocks[event].op):
            allocator.free(allocator.allocate(workspace))
    peak = allocator.peak_allocated
    return StepMemory(
        peak_mib=peak / MIB,
        device_mib=(allocator.peak_reserved + context) / MIB,
        needed_mib=(live + fixed_bytes(profile)) / MIB,
        error=_error(trace, (_doubtful_bytes(trace, workspaces) + buffers) / peak),
    )


def _error(trace: Trace, doubtful_share: float) -> float:
    return (
        _COMPILED_ERROR if trace.runs("compiled") else _LEAST_ERROR
    ) + _DOUBTFUL * doubtful_share


def _doubtful_bytes(trace: Trace, workspaces: dict[int, int]) -> int:
    names = {op: trace.calls[trace.ops[op]].name for op in range(trace.steady_op, len(trace.ops))}
    reserved = sum(block.bytes for block in trace.blocks if names.get(block.op) == "rnn")
    chosen = (size for op, size in workspaces.items() if "convolution" in names.get(op, ""))
    return reserved // trace.steps + max(chosen, default=0)


def live_peak(trace: Trace, sizes: list[int] | None = None) -> int:
    """Returns the most bytes that tensors hold at one time, after the warm-up."""
    return max(trace.held([block.bytes for block in trace.blocks] if sizes is None else sizes))


def memory_split(trace: Trace, mode: Mode, ranks: Ranks = ALONE) -> Split:
    """Splits the step's memory into weights, gradients, optimizer state and activations."""
    sizes = ranks.own_sizes(trace, [block.bytes for block in trace.blocks])

    def held(*roles: Role) -> list[int]:
        pairs = zip(trace.blocks, sizes, strict=True)
        return trace.held([size * (block.role in roles) for block, size in pairs])

    buffers = ranks.buffer_bytes(trace, mode)
    gathered, buckets = (buffers, 0) if ranks.sharded else (0, buffers)
    return Split(
        weights=max(held(Role.WEIGHTS, Role.WEIGHT_COPIES)) + gathered,
        gradients=max(held(Role.GRADIENTS)) + buckets,
        optimizer=min(held(Role.OPTIMIZER)),
        activations=max(held(Role.ACTIVATIONS)),
    )


def max_batch(
    scalable: ScalableTrace, profile: Profile, mode: Mode = BASELINE, ranks: Ranks = ALONE
) -> int | None:
    """Returns the largest batch size that fits: 0 if none does, and None if it is unknown."""
    if not scalable.scalable or not profile.memory_bytes:
        return None
    room = capacity_bytes(profile) * (1 - FRAGMENTATION) - fixed_bytes(profile)
    room -= ranks.buffer_bytes(scalable.trace, mode)

    def peak(batch: int) -> int:
        return live_peak(scalable.trace, ranks.own_sizes(scalable.trace, scalable.sizes_at(batch)))

    low, high = 1, LARGEST_BATCH
    low_peak, high_peak = peak(low), peak(high)
    if low_peak > room or high_peak <= room:
        return 0 if low_peak > room else None
    halve = False
    while high - low > 1:
        # The peak is nearly linear in the batch size, so interpolate. Bisecting on alternate rounds
        # handles the steps for which it is not.
        line = low + int((high - low) * (room - low_peak) / (high_peak - low_peak))
        middle = min(2 * low, (low + high) // 2) if halve else max(line, low + 1)
        if (found := peak(middle)) <= room:
            halve, low, low_peak = not halve and middle > low + 1, middle, found
        else:
            halve, high, high_peak = False, middle, found
    return low


def capacity_bytes(profile: Profile) -> float:
    return profile.memory_bytes * profile.usable_memory


def context_bytes(profile: Profile) -> int:
    """Returns the bytes in use before the first tensor: the CUDA context and the driver's."""
    context = 800 if profile.capability[0] in (9, 10) else 400
    # A real card already reports its memory without the part that the driver's firmware keeps.
    driver = 450 if profile.capability >= (7, 5) and not profile.real else 0
    return (context + driver) * MIB


def _cublas_workspace(profile: Profile) -> int:
    return 32 * MIB if profile.capability >= (9, 0) else 8 * MIB + 128 * 1024


def fixed_bytes(profile: Profile) -> int:
    """Returns what every step needs besides tensors: the context and cuBLAS's two workspaces."""
    return 0 if profile.is_cpu else context_bytes(profile) + 2 * _cublas_workspace(profile)


def _workspaces(trace: Trace, profile: Profile, mode: Mode) -> dict[int, int]:
    """Maps each op that needs temporary memory while it runs to the bytes that it needs."""
    pricer = Pricer(profile, mode)
    by_call = [
        round(work.scratch + max(map(pricer.workspace, work.kernels), default=0))
        for work in map(work_of, trace.calls)
    ]
    return {op: by_call[number] for op, number in enumerate(trace.ops) if by_call[number]}

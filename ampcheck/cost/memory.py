"""A step's memory: its tensors' lives, played through the allocator."""

from dataclasses import dataclass
from itertools import accumulate

from ampcheck.cost.allocator import MIB, Allocator, Piece
from ampcheck.cost.constants import CONSTANTS
from ampcheck.cost.pricing import Pricer
from ampcheck.cost.rules import work_of
from ampcheck.cost.scaling import ScalableTrace
from ampcheck.cost.trace import Trace
from ampcheck.cost.work import Product
from ampcheck.hardware.modes import Mode
from ampcheck.hardware.profile import Profile

LARGEST_BATCH = 2**30
FRAGMENTATION = 0.05
"""The share of a full GPU that is lost in the gaps of segments that the allocator cannot return."""


@dataclass(frozen=True, kw_only=True)
class StepMemory:
    peak_mib: float
    """As `torch.cuda.max_memory_allocated`."""
    device_mib: float
    """With the allocator's cache and the CUDA context, as nvidia-smi shows."""
    needed_mib: float
    """The least that it can run in: no cache, and cuDNN's algorithms without workspace."""


def step_memory(trace: Trace, profile: Profile, mode: Mode) -> StepMemory:
    sizes = [block.bytes for block in trace.blocks]
    live = live_peak(trace, sizes)
    if profile.is_cpu:
        return StepMemory(peak_mib=live / MIB, device_mib=live / MIB, needed_mib=live / MIB)
    context, workspaces = context_bytes(profile), _cudnn_workspaces(trace, profile, mode)
    allocator = Allocator(capacity_bytes(profile) - context)
    for _ in "forward", "backward":  # Each thread has its own handle.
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
    return StepMemory(
        peak_mib=allocator.peak_allocated / MIB,
        device_mib=(allocator.peak_reserved + context) / MIB,
        needed_mib=(live + _fixed_bytes(profile)) / MIB,
    )


def live_peak(trace: Trace, sizes: list[int] | None = None) -> int:
    """The most bytes that tensors hold at one time, after the warm-up."""
    sizes = [block.bytes for block in trace.blocks] if sizes is None else sizes
    changes = [sizes[event] if event >= 0 else -sizes[~event] for event in trace.events]
    start = trace.steady_event
    return max(accumulate(changes[start:], initial=sum(changes[:start])))


def max_batch(scalable: ScalableTrace, profile: Profile) -> int | None:
    """The largest batch that fits: 0 if none does, None where it cannot be told."""
    if not scalable.scalable or not profile.memory_bytes:
        return None
    room = capacity_bytes(profile) * (1 - FRAGMENTATION) - _fixed_bytes(profile)

    def peak(batch: int) -> int:
        return live_peak(scalable.trace, scalable.sizes_at(batch))

    low, high = 1, LARGEST_BATCH
    low_peak, high_peak = peak(low), peak(high)
    if low_peak > room or high_peak <= room:
        return 0 if low_peak > room else None
    halve = False
    while high - low > 1:
        # The peak is nearly a straight line. Halving in between covers the steps where it is not.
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
    """What is in use before the first tensor: the context, and the driver's own reservation."""
    context = 800 if profile.capability[0] in (9, 10) else 400
    # A real card reports its memory without the part that the driver's firmware keeps.
    driver = 450 if profile.capability >= (7, 5) and not profile.real else 0
    return (context + driver) * MIB


def _cublas_workspace(profile: Profile) -> int:
    return 32 * MIB if profile.capability >= (9, 0) else 8 * MIB + 128 * 1024


def _fixed_bytes(profile: Profile) -> int:
    return 0 if profile.is_cpu else context_bytes(profile) + 2 * _cublas_workspace(profile)


def _cudnn_workspaces(trace: Trace, profile: Profile, mode: Mode) -> dict[int, int]:
    """For each convolution that cuDNN runs on NHWC copies, the bytes of those copies."""
    pricer = Pricer(profile, mode)
    by_call = {
        number: round(kernel.bytes * CONSTANTS.transposed_share)
        for number, call in enumerate(trace.calls)
        if "convolution" in call.name
        for kernel in work_of(call).kernels
        if isinstance(kernel, Product) and pricer.transposes(kernel)
    }
    return {op: by_call[number] for op, number in enumerate(trace.ops) if number in by_call}

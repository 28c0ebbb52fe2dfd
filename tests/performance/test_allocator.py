from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ampcheck.performance.cost.allocator import MIB, Allocator, round_up


@pytest.mark.parametrize(
    ("request_", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB + MIB // 2, 10 * MIB + MIB // 2, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # A rest of 1 MiB or less is not split off.
    ],
)
def test_rounding(request_, allocated, reserved):
    allocator = Allocator()
    allocator.allocate(request_)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_freed_neighbours_merge_and_are_reused():
    allocator = Allocator()
    for piece in [allocator.allocate(5 * MIB) for _ in range(4)]:
        allocator.free(piece)
    allocator.allocate(20 * MIB)
    assert allocator.peak_reserved == 20 * MIB


@pytest.mark.parametrize(("capacity", "reserved"), [(100, 70), (50, 40)])
def test_the_cache_is_returned_only_when_memory_is_short(capacity, reserved):
    allocator = Allocator(capacity * MIB)
    allocator.free(allocator.allocate(30 * MIB))
    allocator.allocate(40 * MIB)
    assert allocator.reserved == reserved * MIB


_SIZES = st.one_of(st.integers(1, 2 * MIB), st.integers(1, 64 * MIB))


@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(_SIZES, st.none() | st.integers(0, 99)), max_size=40),
    st.sampled_from([64 * MIB, float("inf")]),
)
def test_live_blocks_never_overlap_and_all_memory_comes_back(actions, capacity):
    allocator, live = Allocator(capacity), []
    for size, victim in actions:
        live.append(piece := allocator.allocate(size))
        assert round_up(size) <= piece.size <= round_up(size) + MIB
        if victim is not None:
            allocator.free(live.pop(victim % len(live)))
        spans = sorted((piece.address, piece.address + piece.size) for piece in live)
        assert all(first[1] <= second[0] for first, second in pairwise(spans))
        assert allocator.allocated == sum(piece.size for piece in live) <= allocator.reserved
    for piece in live:
        allocator.free(piece)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved) == (0, 0)

"""A model of PyTorch's CUDA caching allocator, with the sizes from its AllocatorConfig.h."""

from bisect import bisect_left, insort
from dataclasses import dataclass

MIB = 2**20
GRAIN = 512
SMALL_REQUEST, SMALL_SEGMENT = MIB, 2 * MIB
MEDIUM_REQUEST, MEDIUM_SEGMENT = 10 * MIB, 20 * MIB
LARGE_GRAIN = 2 * MIB


def round_up(size: int, grain: int = GRAIN) -> int:
    return -(-size // grain) * grain


@dataclass(slots=True, eq=False)
class Piece:
    """A contiguous block within a segment, linked to the blocks before and after it."""

    address: int
    size: int
    small: bool
    free: bool = True
    before: "Piece | None" = None
    after: "Piece | None" = None


class Allocator:
    """Tracks allocated and reserved bytes the way the CUDA caching allocator would.

    It serves each request by best fit from cached segments, and returns free segments to the driver
    only when `capacity` would be exceeded.

        allocator = Allocator()
        allocator.allocate(1000)
        allocator.allocated, allocator.reserved  # 1024 bytes and 2 MiB
    """

    def __init__(self, capacity: float = float("inf")) -> None:
        self.capacity = capacity
        self.allocated = self.peak_allocated = 0
        self.reserved = self.peak_reserved = 0
        self._pools: dict[bool, list[tuple[int, int, Piece]]] = {True: [], False: []}
        self._next_address = 0

    def allocate(self, size: int) -> Piece:
        """Allocates a block. It exceeds `capacity` rather than fail, so the shortfall is known."""
        size = round_up(max(size, 1))
        small = size <= SMALL_REQUEST
        pool = self._pools[small]
        at = bisect_left(pool, (size,))
        piece = pool.pop(at)[2] if at < len(pool) else self._new_segment(size, small)
        if piece.size - size >= (GRAIN if small else SMALL_REQUEST + 1):
            self._split(piece, size)
        piece.free = False
        self.allocated += piece.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return piece

    def free(self, piece: Piece) -> None:
        self.allocated -= piece.size
        piece.free = True
        if piece.after and piece.after.free:
            self._merge(piece, self._take(piece.after))
        if piece.before and piece.before.free:
            piece = self._merge(self._take(piece.before), piece)
        self._put(piece)

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            for _, _, piece in list(pool):
                if piece.before is None and piece.after is None:
                    self.reserved -= self._take(piece).size

    def _new_segment(self, request: int, small: bool) -> Piece:
        size = SMALL_SEGMENT if small else MEDIUM_SEGMENT
        size = size if request < MEDIUM_REQUEST else round_up(request, LARGE_GRAIN)
        if self.reserved + size > self.capacity:
            self.empty_cache()
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._next_address += size
        return Piece(self._next_address - size, size, small)

    def _split(self, piece: Piece, size: int) -> None:
        rest = Piece(piece.address + size, piece.size - size, piece.small, True, piece, piece.after)
        if piece.after:
            piece.after.before = rest
        piece.size, piece.after = size, rest
        self._put(rest)

    def _merge(self, first: Piece, second: Piece) -> Piece:
        first.size += second.size
        first.after = second.after
        if second.after:
            second.after.before = first
        return first

    def _put(self, piece: Piece) -> None:
        insort(self._pools[piece.small], (piece.size, piece.address, piece))

    def _take(self, piece: Piece) -> Piece:
        pool = self._pools[piece.small]
        del pool[bisect_left(pool, (piece.size, piece.address))]
        return piece

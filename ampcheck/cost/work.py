"""What an op asks of a GPU, whichever GPU it is."""

from dataclasses import dataclass
from typing import Literal

from ampcheck.cost.trace import Attention


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A kernel that does little arithmetic on each element that it moves."""

    bytes: float
    indexed: float = 0
    """Elements that are handled one at a time, not as vectors, so that issuing may be the limit."""
    launches: int = 1


@dataclass(frozen=True, kw_only=True)
class Convolution:
    filter: tuple[int, ...]
    strided: bool
    depthwise: bool
    channels_last: bool
    batch: int


@dataclass(frozen=True, kw_only=True)
class Product:
    """`count` products of an m x k and a k x n matrix. Convolution and attention are such, too."""

    m: int
    n: int
    k: int
    count: int = 1
    dtype: str
    bytes: float
    sizes: tuple[int, ...]
    """The sizes that Tensor Core kernels want in multiples of 16 bytes."""
    convolution: Convolution | None = None
    attention: Attention | None = None
    share: float = 1.0
    """The part that is computed: half, under a causal mask."""
    launches: int = 1
    """How many kernels in a row, each of this size: an RNN's time steps."""

    @property
    def flops(self) -> float:
        return 2 * self.m * self.n * self.k * self.count * self.share * self.launches

    @property
    def itemsize(self) -> int:
        return {"float16": 2, "bfloat16": 2, "float64": 8, "complex64": 8}.get(self.dtype, 4)

    @property
    def unaligned_sizes(self) -> tuple[int, ...]:
        return tuple(size for size in self.sizes if size * self.itemsize % 16)


@dataclass(frozen=True, kw_only=True)
class Work:
    kernels: tuple[Stream | Product, ...] = ()
    host: Literal["launch", "bookkeeping"] = "launch"
    tensors: int = 0
    """For an op on lists: each tensor costs the host a little more."""
    waits: bool = False
    """Whether the host waits for the GPU to finish."""
    transferred: float = 0
    """Bytes between host and device."""
    guessed: bool = False
    """No rule knows this op, so it is priced as reading its inputs and writing its results."""

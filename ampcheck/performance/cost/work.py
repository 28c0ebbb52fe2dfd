"""What an op asks of a GPU, whichever GPU it is.

A rule in `rules/` turns an op into a `Work`: a list of kernels, each a `Stream`, a `ColumnSum`
or a `Product`. `pricing/` then says how long each takes on one GPU.
"""

from dataclasses import dataclass
from enum import Enum
from math import gcd, prod
from typing import Literal, NamedTuple

from ampcheck.hardware.attention import Attention
from ampcheck.performance.cost.trace import Operand

VECTOR_BYTES = 16
"""The widest load of one thread. Fast kernels need rows that start on such a boundary."""


class Kind(Enum):
    """Kernels that are priced alike, and so share an error."""

    MATMUL = "matmul"
    UNALIGNED_MATMUL = "unaligned matmul"
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise convolution"
    ATTENTION = "attention"
    RNN = "RNN"
    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    SOFTMAX = "softmax"
    LAYER_NORM = "layer norm"
    BATCH_NORM = "batch norm"
    POOLING = "pooling"
    INDEXING = "indexing"
    LISTS = "ops on lists"
    COMPILED = "compiled"
    UNRECORDED = "unrecorded"
    """Priced from the kernel's source or by analogy, with no recording to hold it to."""


class Loop(NamedTuple):
    """Work in a kernel that memory traffic does not account for."""

    pace: str
    """The field of `Constants` that gives the cycles of one step."""
    steps: float
    serial: bool = False
    """Whether one thread block takes all these steps. Otherwise the multiprocessors share them."""


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A kernel that does little arithmetic on each element that it moves."""

    bytes: float = 0
    loops: tuple[Loop, ...] = ()
    launches: int = 1
    kind: Kind = Kind.UNRECORDED


@dataclass(frozen=True, kw_only=True)
class ColumnSum:
    """A reduction across rows, such as a bias's gradient. Its plan depends on the GPU's size."""

    rows: int
    columns: int
    bytes: float
    launches: int = 1
    kind: Kind = Kind.REDUCTION


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """What a convolution's product does not say of it."""

    computes: Literal["result", "image", "weight"]
    """The forward pass, or one of the two gradients. A transposed one swaps the first two."""
    image: Operand
    result: Operand
    filter: tuple[int, ...]
    stride: int
    dilated: bool
    depthwise: bool
    channels_last: bool
    is_matmul: bool
    """Whether cuDNN hands it to cuBLAS as it lies in memory, which it can for a 1 x 1 filter."""

    @property
    def batch(self) -> int:
        return self.image.shape[0]

    @property
    def taps(self) -> int:
        return prod(self.filter)


@dataclass(frozen=True, kw_only=True)
class Scores:
    """What attention's product does not say of it."""

    call: Attention
    backward: bool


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
    across: int = 0
    """How many of the two matrices are not stored along k."""
    can_split: bool = True
    """Whether the library splits k, where there are too few tiles to fill the GPU."""
    convolution: Convolution | None = None
    attention: Scores | None = None
    recurrent: bool = False
    share: float = 1.0
    """The part that is computed: half, under a causal mask."""
    launches: int = 1
    """How many kernels in a row, each of this size: an RNN's time steps."""

    @property
    def flops(self) -> float:
        return 2 * self.m * self.n * self.k * self.count * self.share * self.launches

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("float8")

    @property
    def itemsize(self) -> int:
        if self.is_fp8:
            return 1
        return {"float16": 2, "bfloat16": 2, "float64": 8, "complex64": 8}.get(self.dtype, 4)

    @property
    def unaligned_sizes(self) -> tuple[int, ...]:
        return tuple(size for size in self.sizes if size * self.itemsize % VECTOR_BYTES)

    @property
    def alignment(self) -> int:
        """The most bytes that one load can fetch from any row."""
        return gcd(VECTOR_BYTES, *(size * self.itemsize for size in self.sizes))

    @property
    def kind(self) -> Kind:
        if self.is_fp8 or (self.attention and self.attention.call.is_flex):
            return Kind.UNRECORDED
        if self.attention:
            return Kind.ATTENTION
        if self.recurrent:
            return Kind.RNN
        if self.convolution is None:
            return Kind.UNALIGNED_MATMUL if self.unaligned_sizes else Kind.MATMUL
        if self.convolution.depthwise:
            return Kind.DEPTHWISE
        is_grouped = self.count > 1 and not self.convolution.is_matmul
        return Kind.UNRECORDED if is_grouped else Kind.CONVOLUTION


Kernel = Stream | ColumnSum | Product


@dataclass(frozen=True, kw_only=True)
class Work:
    """All that one op costs: its kernels, and what the host does for it."""

    kernels: tuple[Kernel, ...] = ()
    host: Literal["launch", "bookkeeping", "nothing"] = "launch"
    tensors: int = 0
    """For an op on lists: each tensor costs the host a little more."""
    waits: bool = False
    """Whether the host waits for the GPU to finish."""
    transferred: float = 0
    """Bytes between host and device."""
    scratch: float = 0
    """Bytes of the temporary tensors that it makes on the way."""
    guessed: bool = False
    """No rule knows this op, so it is priced as reading its inputs and writing its results."""

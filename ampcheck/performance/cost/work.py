"""Describes the work that an op gives a GPU, independently of which GPU it is.

A rule in `rules/` turns an op into a `Work`: a list of kernels, each a `Stream`, a `ColumnSum` or a
`Product`. `pricing/` then estimates how long each takes on a particular GPU.
"""

from dataclasses import dataclass
from enum import Enum
from math import gcd, prod
from typing import Literal, NamedTuple

from ampcheck.hardware.attention import Attention
from ampcheck.performance.cost.trace import Operand

VECTOR_BYTES = 16
"""The widest load that one thread can make. Fast kernels need rows aligned to this many bytes."""


class Kind(Enum):
    """A family of kernels that are estimated in the same way, and so share an error bar."""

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
    """Estimated from the kernel's source or by analogy, with no recording to check it against."""


class Loop(NamedTuple):
    """A kernel's work beyond its memory traffic, as a number of steps of fixed cost.

    For example, `Loop("random", 1000)` is the cost of generating 1000 random numbers.
    """

    pace: str
    """The name of the field in `Constants` that gives the cycles per step."""
    steps: float
    serial: bool = False
    """Whether one thread block runs all the steps. Otherwise all multiprocessors share them."""


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A kernel that mostly moves data, and does little arithmetic per element."""

    bytes: float = 0
    loops: tuple[Loop, ...] = ()
    launches: int = 1
    kind: Kind = Kind.UNRECORDED


@dataclass(frozen=True, kw_only=True)
class ColumnSum:
    """A reduction across rows, such as a bias gradient.

    How it is split depends on the GPU's size.
    """

    rows: int
    columns: int
    bytes: float
    launches: int = 1
    kind: Kind = Kind.REDUCTION


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """The details of a convolution that its `Product` does not capture."""

    computes: Literal["result", "image", "weight"]
    """The forward result, or the gradient of the input image or of the weight.

    A transposed convolution swaps the first two.
    """
    image: Operand
    result: Operand
    filter: tuple[int, ...]
    stride: int
    dilated: bool
    depthwise: bool
    channels_last: bool
    is_matmul: bool
    """Whether cuDNN passes it to cuBLAS without a copy, which is possible for a 1 x 1 filter."""

    @property
    def batch(self) -> int:
        return self.image.shape[0]

    @property
    def taps(self) -> int:
        return prod(self.filter)


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The details of an attention kernel that its `Product` does not capture."""

    call: Attention
    backward: bool


@dataclass(frozen=True, kw_only=True)
class Product:
    """A kernel that computes `count` products of an m x k matrix and a k x n matrix.

    Convolutions and attention are also described as products.
    """

    m: int
    n: int
    k: int
    count: int = 1
    dtype: str
    bytes: float
    sizes: tuple[int, ...]
    """The sizes that must span a multiple of 16 bytes for the fastest Tensor Core kernels."""
    across: int = 0
    """How many of the two matrices are not contiguous along k."""
    can_split: bool = True
    """Whether the library may split k when there are too few tiles to fill the GPU."""
    convolution: Convolution | None = None
    attention: Scores | None = None
    recurrent: bool = False
    share: float = 1.0
    """The fraction of the product that is computed, which is half under a causal mask."""
    launches: int = 1
    """How many times the kernel runs in a row, such as once per time step of an RNN."""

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
        """The largest number of bytes, up to 16, to which every row is aligned."""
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
    """Everything that one op costs: its kernels, and the host's work to launch them."""

    kernels: tuple[Kernel, ...] = ()
    host: Literal["launch", "bookkeeping", "nothing"] = "launch"
    tensors: int = 0
    """The number of tensors in a foreach op. Each adds a little host time."""
    waits: bool = False
    """Whether the host waits for the GPU to finish."""
    transferred: float = 0
    """The bytes copied between host and device."""
    scratch: float = 0
    """The bytes of temporary tensors that the op allocates internally."""
    guessed: bool = False
    """Whether the op has no rule, and is assumed just to read its inputs and write its results."""

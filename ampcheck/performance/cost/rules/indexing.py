"""Rules for ops that compute an address for each element: gathers, scatters and pooling."""

from math import prod

from ampcheck.performance.cost.rules.table import all_bytes, device_bytes, largest, rule
from ampcheck.performance.cost.trace import Call
from ampcheck.performance.cost.work import Kernel, Kind, Loop, Stream

_MOST_UNSORTED = 3072
"""An embedding's backward sorts its indices only if there are more than this (Embedding.cu)."""
_SORTING_LAUNCHES = 29
"""The kernel launches that were recorded for an embedding's backward pass when it sorts."""
_CORNERS = {"nearest": 1, "trilinear": 8, "bilinear": 4, "bicubic": 16, "linear": 2, "_2d": 4}
"""How many input elements contribute to one result, keyed by a fragment of the op's name."""


@rule("""tril triu flip roll repeat repeat_interleave nonzero masked_select masked_scatter bincount
    histc multinomial im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle unfold_backward
    searchsorted bucketize isin _pack_padded_sequence as_strided_scatter slice_scatter
    select_scatter affine_grid_generator reflection_pad1d reflection_pad2d reflection_pad3d
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d
    replication_pad2d replication_pad3d replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward""")
def one_by_one(call: Call) -> list[Kernel]:
    """One pass that computes each element's address. This is also the rule for unknown ops."""
    return [Stream(bytes=all_bytes(call), loops=(Loop("strided", 3 * largest(call).elements),))]


_POOLS = """max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d"""


@rule(_POOLS)
def _pool(call: Call) -> list[Kernel]:
    image, result = call.inputs[0], call.outputs[0]
    window = call.option("kernel_size", ())
    if len(window) == 1:
        window *= 3 if "3d" in call.name else 2
    # A global pool is sometimes written as a window that is larger than any image.
    inside = map(min, reversed(window), reversed(image.shape))
    visits = result.elements * prod(inside) if window else image.elements
    return [Stream(bytes=all_bytes(call), loops=(Loop("window", visits),), kind=Kind.POOLING)]


@rule(" ".join(f"{name}_backward" for name in _POOLS.split()))
def _pool_backward(call: Call) -> list[Kernel]:
    """Pooling's backward pass, which does not read the input image itself."""
    moved = all_bytes(call) - call.outputs[0].bytes
    loop = Loop("window_backward", call.outputs[0].elements)
    return [Stream(bytes=moved, loops=(loop,), kind=Kind.POOLING)]


_RESAMPLING = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d"""


@rule(" ".join(f"{name} {name}_backward" for name in _RESAMPLING.split()))
def _resample(call: Call) -> list[Kernel]:
    """Interpolation reads each result's neighbours. Backward does one atomic add per neighbour."""
    corners = next((count for part, count in _CORNERS.items() if part in call.name), 8)
    elements, result = largest(call).elements, call.outputs[0]
    if call.name.endswith("backward"):
        return [Stream(bytes=all_bytes(call), loops=(Loop("window", (corners + 1) * elements),))]
    loops = [Loop("strided", (2 + corners / 2) * elements)]
    if call.name.startswith("upsample") and corners > 1 and not result.channels_last:
        # One thread per pixel loops over all images and channels (UpSampleBilinear2d.cu).
        loops.append(Loop("column_walk", prod(result.shape[:2]), serial=True))
    return [Stream(bytes=all_bytes(call), loops=tuple(loops))]


@rule("embedding index index_select _unsafe_index")
def _gather_rows(call: Call) -> list[Kernel]:
    """A row lookup, which reads only the rows that it selects."""
    moved = device_bytes(call.inputs[1:]) + 2 * device_bytes(call.outputs)
    loop = Loop("strided", 2 * call.outputs[0].elements)
    return [Stream(bytes=moved, loops=(loop,), kind=Kind.INDEXING)]


@rule("gather take")
def _gather_elements(call: Call) -> list[Kernel]:
    moved = device_bytes(call.inputs[1:]) + 2 * device_bytes(call.outputs)
    return [Stream(bytes=moved, loops=(Loop("strided", 4 * call.outputs[0].elements),))]


@rule("_embedding_bag _embedding_bag_forward_only")
def _bag(call: Call) -> list[Kernel]:
    table, indices = call.inputs[:2]
    read = indices.elements * table.shape[-1]
    moved = read * table.itemsize + device_bytes(call.outputs)
    return [Stream(bytes=moved, loops=(Loop("strided", 2 * read),))]


@rule("""index_put _index_put_impl index_add index_copy index_fill scatter scatter_add
    scatter_reduce put""")
def _scatter(call: Call) -> list[Kernel]:
    values = max(call.inputs[1:], key=lambda operand: operand.elements)
    moved = device_bytes(call.inputs[1:]) + 2 * values.bytes
    # An index_put that accumulates sorts its indices first, in about eight kernels.
    launches = 9 if call.option("accumulate") else 1
    loop = Loop("strided", 4 * values.elements)
    kernels: list[Kernel] = [Stream(bytes=moved, loops=(loop,), launches=launches)]
    if not call.name.endswith("_"):
        kernels.append(Stream(bytes=2 * device_bytes(call.outputs), kind=Kind.POINTWISE))
    return kernels


@rule("embedding_dense_backward _embedding_bag_backward")
def _embedding_backward(call: Call) -> list[Kernel]:
    """The kernel sorts the indices, sums the rows of equal ones, and writes out the sums."""
    rows = call.inputs[1].elements
    elements = rows * call.outputs[0].shape[-1]
    launches = _SORTING_LAUNCHES if rows > _MOST_UNSORTED else 1
    loop = Loop("embedding_backward", elements)
    if rows <= _MOST_UNSORTED:
        loop = Loop("embedding_walk", rows, serial=True)
    moved = 4 * elements * call.outputs[0].itemsize
    return [Stream(bytes=moved, loops=(loop,), launches=launches, kind=Kind.INDEXING)]


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _nll_loss(call: Call) -> list[Kernel]:
    """The loss touches one score per target, which costs a whole 32-byte memory sector."""
    targets = sum(operand.elements for operand in call.inputs if operand.dtype == "int64")
    return [Stream(bytes=(8 + 32) * targets, kind=Kind.INDEXING)]


@rule("_ctc_loss _ctc_loss_backward")
def _ctc_loss(call: Call) -> list[Kernel]:
    """CTC loss uses one thread block per example, which processes the time steps serially."""
    scores = next(operand for operand in call.inputs if len(operand.shape) == 3)
    walk = Loop("column_walk", 2 * scores.shape[0], serial=True)
    return [Stream(bytes=all_bytes(call), loops=(walk,), launches=2)]

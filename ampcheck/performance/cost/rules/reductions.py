"""Rules for ops that combine elements along a dimension: sums, softmaxes, scans and sorts."""

from math import ceil, log2, prod

from ampcheck.performance.cost.rules.table import all_bytes, largest, rule
from ampcheck.performance.cost.trace import Call, Operand
from ampcheck.performance.cost.work import ColumnSum, Kernel, Kind, Loop, Stream

_SHORTEST_VECTORISED = 128
"""A row shorter than this is summed without vectorized loads (Reduce.cuh)."""
_SHARED_MEMORY = 48 * 1024
"""A softmax keeps a row of up to this many bytes in shared memory (SoftMax.cu)."""
_LONGEST_SORTED_IN_A_BLOCK, _RADIX_LAUNCHES = 4096, 21
"""A longer row is sorted by CUB's radix sort, which launched this many kernels in the recordings.
"""


def _dims(call: Call, data: Operand) -> set[int]:
    """Returns the dimensions that the op reduces (by default all), leaving out those of size 1."""
    named, rank = call.option("dim"), len(data.shape)
    dims = (named,) if isinstance(named, int) else named or range(rank)
    return {dim % rank for dim in dims if rank and data.shape[dim] > 1}


def _innermost(data: Operand) -> int:
    if data.inner >= 0:
        return data.inner
    return max((dim for dim, size in enumerate(data.shape) if size > 1), default=0)


@rule("""sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean norm
    linalg_vector_norm logsumexp aminmax nansum count_nonzero _is_any_true _is_all_true""")
def _reduction(call: Call) -> list[Kernel]:
    data = call.inputs[0]
    dims = _dims(call, data)
    length = prod(data.shape[dim] for dim in dims)
    results = data.elements // max(length, 1)
    if dims and _innermost(data) not in dims:
        return [ColumnSum(rows=length, columns=results, bytes=all_bytes(call))]
    loops = [Loop("reduced_row", results)]
    is_one_run = not dims or max(dims) - min(dims) < len(dims)
    if length < _SHORTEST_VECTORISED or not (is_one_run and data.dense):
        loops.append(Loop("reduced_element", data.elements))
    return [Stream(bytes=all_bytes(call), loops=tuple(loops), kind=Kind.REDUCTION)]


@rule("""equal allclose is_nonzero _local_scalar_dense _linalg_check_errors binary_cross_entropy
    binary_cross_entropy_with_logits _weight_norm_interface _weight_norm_interface_backward
    trace _chunk_cat chunk_cat split_with_sizes_copy all_gather_copy_in""")
def _one_pass(call: Call) -> list[Kernel]:
    return [Stream(bytes=all_bytes(call))]


@rule("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
def _softmax(call: Call) -> list[Kernel]:
    """A softmax rereads a row that does not fit in shared memory: twice forward, once backward."""
    data, moved = call.inputs[0], all_bytes(call)
    dims = _dims(call, data)
    if prod(data.shape[dim] for dim in dims) * data.itemsize > _SHARED_MEMORY:
        moved += data.bytes if call.name.endswith("backward_data") else 2 * data.bytes
    loops = [Loop("softmax", data.elements)]
    if dims and _innermost(data) not in dims:
        loops.append(Loop("reduced_element", data.elements))
    return [Stream(bytes=moved, loops=tuple(loops), kind=Kind.SOFTMAX)]


@rule("cumsum cumprod cummax cummin logcumsumexp _logcumsumexp")
def _scan(call: Call) -> list[Kernel]:
    """Along an outer dimension, one thread of a scan covers the whole length (ScanUtils.cuh)."""
    data = call.inputs[0]
    dims = _dims(call, data)
    loops = [Loop("strided", 4 * data.elements)]
    if dims and _innermost(data) not in dims:
        loops.append(Loop("partial_sum", data.shape[min(dims)], serial=True))
    return [Stream(bytes=all_bytes(call), loops=tuple(loops))]


@rule("sort topk kthvalue median _unique2 unique_dim unique_consecutive _fft_r2c _fft_c2r _fft_c2c")
def _several_passes(call: Call) -> list[Kernel]:
    """Radix sorts and FFTs handle about eight bits of the length in each pass."""
    passes = max(1, ceil(log2(max(call.inputs[0].shape, default=1) + 1) / 8))
    loop = Loop("strided", 8 * passes * largest(call).elements)
    is_long = max(call.inputs[0].shape, default=1) > _LONGEST_SORTED_IN_A_BLOCK
    launches = _RADIX_LAUNCHES if is_long and "fft" not in call.name else passes
    return [Stream(bytes=passes * all_bytes(call), loops=(loop,), launches=launches)]

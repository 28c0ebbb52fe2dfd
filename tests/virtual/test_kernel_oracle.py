"""The virtual GPU has the 16-bit kernels that torch's op_db lists for CUDA, and no others."""

import re
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ampcheck import virtual_gpu

SAMPLES = 4
# These exist only in a CUDA build or call a vendor's library by name.
NEEDS_CUDA_ITSELF = r"jiterator|torch\.ops\.aten\._\w+_attention|_scaled_mm|without_cudnn"
# Their samples take no notice of the dtype that is asked for.
IGNORE_THE_DTYPE = {"broadcast_shapes", "nn.functional.silu.complex"}
# op_db lists CUDA's dtypes for it although the test is for the CPU only. An H200 refused it.
ONLY_ON_THE_CPU = {"sparse.mm.reduce"}
# op_db lists bfloat16 for these only where it finds a GPU.
LISTED_ONLY_WITH_A_GPU = {"addbmm", "bmm", "matmul", "__rmatmul__", "nn.functional.bilinear"}


def problem(op, dtype):
    """How the virtual GPU differs from op_db for this op, if it does."""
    is_supported = dtype in op.supported_dtypes("cuda")
    is_supported |= dtype == torch.bfloat16 and op.name in LISTED_ONLY_WITH_A_GPU
    # So does torch 2.9 for cuFFT's float16.
    is_supported |= dtype == torch.float16 and op.name.startswith("fft.")
    try:
        for sample in islice(op.sample_inputs("cuda", dtype), SAMPLES if is_supported else 200):
            result = op(sample.input, *sample.args, **sample.kwargs)
            on_gpu = any(getattr(x, "is_cuda", False) for x in tree_leaves(sample.input))
            is_moved = op.name in ("to", "cpu") or "device" in sample.kwargs
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            if on_gpu and not is_moved and not all(x.is_cuda for x in tensors):
                return "a result is on the CPU"
    except Exception as error:
        return f"raises {error}"[:120] if is_supported else None
    return None if is_supported else "runs, but CUDA has no such kernel"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.slow
def test_kernels_match_op_db(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if not re.search(NEEDS_CUDA_ITSELF, op.full_name)]
    ops = [op for op in ops if op.full_name not in IGNORE_THE_DTYPE | ONLY_ON_THE_CPU]
    with virtual_gpu("a100"):
        problems = {op.full_name: found for op in ops if (found := problem(op, dtype))}
    assert len(ops) > 500
    assert problems == {}

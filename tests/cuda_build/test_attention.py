"""The virtual GPU chooses the attention backend that torch's CUDA build chooses."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch
from torch.nn.attention import SDPBackend

from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.detect import detect_gpu
from ampcheck.virtual.attention import kind_of_call

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
HEAD_SIZES = [(size, size) for size in (20, 30, 64, 128, 160, 200, 256, 512)] + [
    (192, 128),
    (64, 32),
]
# The leading dimensions of the queries and of the keys.
SHAPES = [
    ((2, 4, 8), (2, 4, 8)),
    ((2, 4, 8), (2, 2, 8)),
    ((2, 4, 8), (2, 1, 8)),
    ((2, 4, 1), (2, 4, 8)),
    ((2, 4, 8), (2, 4, 1)),
    ((4, 8), (4, 8)),
    ((8,), (8,)),
]
MASKS = None, "causal", "boolean", "learned", "strided"


def calls():
    for dtype, sizes, (queries, keys), trains in product(DTYPES, HEAD_SIZES, SHAPES, (False, True)):
        shapes = (*queries, sizes[0]), (*keys, sizes[0]), (*keys, sizes[1])
        made = (torch.empty(s, dtype=dtype, device="cuda", requires_grad=trains) for s in shapes)
        inputs = dict(zip(("query", "key", "value"), made, strict=True))
        inputs["enable_gqa"] = queries[:-1] != keys[:-1]
        for mask, dropout in product(MASKS, (0.0, 0.1, 0.25)):
            masked = {"attn_mask": mask_of(mask, queries[-1], keys[-1], dtype)}
            yield inputs | masked | {"is_causal": mask == "causal", "dropout_p": dropout}


def mask_of(kind, rows, columns, dtype):
    if kind in (None, "causal"):
        return None
    if kind == "strided":
        return torch.empty_strided((rows, columns), (2 * columns, 2), dtype=dtype, device="cuda")
    dtype = torch.bool if kind == "boolean" else dtype
    return torch.empty(rows, columns, dtype=dtype, device="cuda", requires_grad=kind == "learned")


def disagreements(profile):
    for call in calls():
        kind = kind_of_call(call)
        if kind.dimensions == 3 and (kind.needs_gradient or kind.mask_needs_gradient):
            continue  # The oracle adds a dimension below autograd, and so loses `requires_grad`.
        theirs = torch._fused_sdp_choice(**call)
        if int(BACKENDS[kind.choice(profile)]) != theirs:
            yield f"torch takes {SDPBackend(theirs).name} for {kind}"


def compare():
    """Prints what differs on the detected card, by default and with deterministic algorithms."""
    profile = detect_gpu()
    wrong = list(disagreements(profile))
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    wrong += disagreements(profile)
    print(profile.capability_text, len(wrong), *wrong[:: len(wrong) // 10 + 1], sep="\n")


@pytest.mark.parametrize(
    "capability", [90, *(pytest.param(c, marks=pytest.mark.slow) for c in (75, 80, 86, 100, 120))]
)
def test_the_choice_is_torchs(capability):
    # A process of its own, since torch reads the card once.
    environment = os.environ | {"STUB_CAPABILITY": str(capability)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.stdout == f"{capability / 10}\n0\n", done.stdout + done.stderr


def test_profiles_have_the_cudnn_that_comes_with_torch():
    assert find_profile("h100").cudnn == detect_gpu().cudnn


if __name__ == "__main__":
    compare()

"""Predicts which backend `scaled_dot_product_attention` uses on a given GPU.

The rules follow PyTorch's sdp_utils.cpp. tests/cuda_build/test_attention.py compares them with the
choices that torch's CUDA build makes.
"""

from typing import NamedTuple

from ampcheck.hardware.profile import Profile

ATTENTION_BACKENDS = ("cudnn", "flash", "efficient", "math")
"""The backends, in the order in which PyTorch tries them on cards where it prefers cuDNN."""
_HALF = ("float16", "bfloat16")


class Attention(NamedTuple):
    """The properties of one attention call that decide its backend and its cost.

    call = Attention(dtype="float16", head_size=64)
    call.choice(find_profile("a100"))  # "flash"
    call.choice(find_profile("t4"))  # "efficient"
    """

    dtype: str
    head_size: int
    has_mask: bool = False
    enabled: frozenset[str] = frozenset(ATTENTION_BACKENDS)
    dimensions: int = 4
    value_size: int | None = None
    """The head size of the values, if it differs from that of the queries and keys."""
    grouped: bool = False
    """Whether there are fewer key heads than query heads (grouped-query attention)."""
    needs_gradient: bool = False
    mask_needs_gradient: bool = False
    strided_inputs: bool = False
    strided_mask: bool = False
    """Whether the mask's last dimension has a stride other than 1."""
    causal: bool = False
    is_square: bool = True
    """Whether there are as many keys as queries."""
    single_query: bool = False
    single_key: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    """Whether `torch.use_deterministic_algorithms` is on."""
    is_flex: bool = False

    @property
    def has_dropout(self) -> bool:
        return self.dropout > 0

    @property
    def sizes(self) -> tuple[int, int]:
        """The head size of the queries and keys, and that of the values."""
        return self.head_size, self.value_size or self.head_size

    def choice(self, profile: Profile) -> str | None:
        """Returns the first enabled backend that supports this call, or None if none does."""
        able = {"math"}
        # From torch 2.14, inputs without a batch dimension are given one.
        is_batched = self.dimensions in ((3, 4) if profile.torch_release >= (2, 14) else (4,))
        if is_batched and not (self.strided_inputs or self.strided_mask):
            able |= {name for name, fits in _FUSED.items() if fits(self, profile)}
        cudnn_first = profile.capability[0] in (9, 10) and profile.cudnn > (9, 15, 0)
        order = ATTENTION_BACKENDS if cudnn_first else (*ATTENTION_BACKENDS[1:], "cudnn")
        return next((name for name in order if name in self.enabled and name in able), None)

    def backend(self, profile: Profile) -> str:
        """Returns the backend whose cost to estimate: "math" if no backend supports the call."""
        return self.choice(profile) or "math"

    def is_fused(self, profile: Profile) -> bool:
        return self.backend(profile) != "math"


def _cudnn_fits(call: Attention, profile: Profile) -> bool:
    if call.dtype not in _HALF or profile.capability < (8, 0) or profile.cudnn < (9, 0, 0):
        return False
    if call.mask_needs_gradient or call.deterministic or call.single_key:
        return False
    # torch 2.14 also avoids a faulty kernel for decoding on data-centre Blackwell cards.
    avoids_decoding = profile.capability[0] == 10 and profile.torch_release >= (2, 14)
    if call.single_query and (call.has_dropout or avoids_decoding):
        return False
    # Some cuDNN kernels round the dropout probability to a multiple of 1/16.
    if profile.torch_release >= (2, 12) and call.dropout * 16 % 1:
        return False
    return _cudnn_takes_head_sizes(call, profile)


def _cudnn_takes_head_sizes(call: Attention, profile: Profile) -> bool:
    if any(size % 8 for size in call.sizes):
        return False
    if max(call.sizes) <= 128:
        return True
    if profile.capability[0] not in (9, 10):
        return False
    if call.sizes == (192, 128):
        return profile.cudnn >= (9, 11, 0)
    if profile.torch_release < (2, 14) or profile.cudnn <= (9, 22, 0):
        return False
    return call.sizes == (256, 256) if call.needs_gradient else max(call.sizes) <= 256


def _flash_fits(call: Attention, profile: Profile) -> bool:
    size, value_size = call.sizes
    if call.dtype not in _HALF or profile.capability < (8, 0) or call.has_mask:
        return False
    if size != value_size or size > 256 or (call.causal and not call.is_square):
        return False
    # These cards have too little shared memory for the backward pass of some large heads.
    is_small_card = (8, 6) <= profile.capability <= (8, 9) or profile.capability[0] == 12
    if call.needs_gradient and is_small_card and size > 192:
        return size > 224 and not call.has_dropout
    return True


def _efficient_fits(call: Attention, profile: Profile) -> bool:
    if profile.capability < (5, 0) or (call.grouped and profile.torch_release < (2, 14)):
        return False
    ampere = profile.capability >= (8, 0)
    if call.dtype == "float32":
        alignment = 4 if ampere else 1
    elif call.dtype == "float16" or (call.dtype == "bfloat16" and ampere):
        alignment = 8 if profile.capability >= (7, 0) else 1
    else:
        return False
    return all(size % alignment == 0 for size in call.sizes)


_FUSED = {"cudnn": _cudnn_fits, "flash": _flash_fits, "efficient": _efficient_fits}

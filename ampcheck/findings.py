"""The names of the checks and the codes of their findings.

Users' files refer to these names, so they must never change. Each code has a section in
docs/findings.md.
"""

from typing import NamedTuple

from ampcheck.verdict import Severity

CHECKS = (
    "runs",
    "parity",
    "gradients",
    "scaler",
    "outputs",
    "full_size",
    "long_run",
    "equivalence",
    "memory",
    "speed",
    "tensor_cores",
)
LOAD = "load"
"""The check name that is reported for a module that could not be loaded."""


class Code(NamedTuple):
    """One kind of finding."""

    checks: tuple[str, ...]
    """The checks that can report this finding."""
    meaning: str
    severity: Severity = "error"
    """The default severity. An error that the user's code recovers from becomes a warning."""


_RUNS = ("runs",)
_COMPARED = ("parity", "gradients", "outputs")
_SCALER = ("scaler",)
_AGAINST = ("equivalence",)
COST_CHECKS = ("memory", "speed", "tensor_cores")

CODES = {
    "forward-overflow": Code(_RUNS, "An op's result is larger than its 16-bit dtype can hold."),
    "flushed-to-zero": Code(_RUNS, "A value rounds to zero in 16 bits, which leads to inf or NaN."),
    "not-finite": Code(_RUNS, "A loss, a weight or a logged value is inf or NaN."),
    "banned-op": Code(_RUNS, "Autocast refuses an op, such as binary_cross_entropy."),
    "constant-overflow": Code(_RUNS, "A constant, such as -1e9, does not fit the dtype."),
    "missing-kernel": Code(_RUNS, "CUDA has no kernel for an op in this dtype."),
    "dtype-mismatch": Code(_RUNS, "An op got tensors of two dtypes."),
    "device-mismatch": Code(_RUNS, "An op got tensors on two devices."),
    "half-parameters": Code(_RUNS, "GradScaler cannot unscale float16 gradients."),
    "scaler-order": Code(_RUNS, "GradScaler's methods are called in the wrong order."),
    "step-raises": Code(_RUNS, "The step raises an exception."),
    "epsilon-vanishes": Code(_RUNS, "An optimizer's epsilon is zero in float16."),
    "rank-failed": Code(_RUNS, "A rank crashed or hung."),
    "wrong-device-type": Code(_RUNS, "Autocast is enabled for another device type."),
    "gpu-unused": Code(_RUNS, "The model never ran on the GPU."),
    "autocast-unused": Code(_RUNS, "No op ran in the mode's precision."),
    "autocast-lost-in-thread": Code(
        _RUNS, "A forward pass in another thread ran without autocast."
    ),
    "low-headroom": Code(_RUNS, "A value is close to float16's largest.", "warning"),
    "loss-spike": Code(_RUNS, "The loss or the gradient norm jumped far up.", "warning"),
    "batchnorm-in-half": Code(_RUNS, "BatchNorm keeps its statistics in 16 bits.", "warning"),
    "ran-eagerly": Code(
        _RUNS, "Code under torch.compile was checked without compiling it.", "info"
    ),
    "not-checked": Code(_RUNS, "No compared run reached this part of the code.", "info"),
    "emulated-bf16": Code(_RUNS, "The GPU has no bfloat16 hardware, and emulates it.", "warning"),
    "precision-loss": Code(_COMPARED, "Rounding in one op changes a result."),
    "gradient-underflow": Code(_COMPARED, "Gradients become zero in float16."),
    "backward-overflow": Code(_COMPARED, "A gradient overflows at every loss scale."),
    "lost-updates": Code(_COMPARED, "Updates are rounded away in a 16-bit tensor."),
    "stale-weight-cache": Code(_COMPARED, "Autocast reuses its copy of a weight that has changed."),
    "differs-from-fp32": Code(_COMPARED, "A result differs from FP32, and no op explains it."),
    "not-explained": Code(_COMPARED, "A fault was found, and the search for its cause failed."),
    "not-compared": Code(_COMPARED, "A value could not be compared with FP32's.", "info"),
    "near-ties": Code(_COMPARED, "Rounding decides between nearly equal values.", "warning"),
    "inconclusive": Code(_COMPARED, "The model is too sensitive for a comparison.", "warning"),
    "attention-mask": Code(_COMPARED, "An attention mask gives other results in 16 bits."),
    "fp8-scale": Code(_COMPARED, "A value does not fit FP8 at its scale."),
    "not-equivalent": Code(
        _AGAINST, "A value differs from that of the other revision or function."
    ),
    "weights-matched": Code(_AGAINST, "Weights were renamed, or start from other values.", "info"),
    "no-scaler": Code(_SCALER, "The step trains in float16 without loss scaling."),
    "direct-step": Code(_SCALER, "The optimizer steps without the scaler."),
    "unscaled-loss": Code(_SCALER, "A loss reaches backward without being scaled."),
    "backward-ignores-scale": Code(_SCALER, "A custom backward drops the loss scale."),
    "scaled-gradients-changed": Code(_SCALER, "Gradients are clipped or changed while scaled."),
    "scale-dependent": Code(_SCALER, "The update depends on the loss scale."),
    "overflow-hidden": Code(_SCALER, "An overflow is removed before the scaler sees it."),
    "overflow-not-skipped": Code(_SCALER, "An update is made with gradients that are not finite."),
    "overflow-leaks": Code(_SCALER, "An overflow still affects training after the skipped update."),
    "raises-on-overflow": Code(_SCALER, "The step raises when a gradient overflows."),
    "gradients-not-cleared": Code(_SCALER, "Gradients are kept after a skipped update."),
    "scaler-rebuilt": Code(_SCALER, "A new scaler is made during training."),
    "no-backoff": Code(_SCALER, "The loss scale does not fall after an overflow."),
    "no-growth": Code(_SCALER, "The loss scale never grows."),
    "scale-collapse": Code(_SCALER, "The loss scale keeps falling."),
    "scale-never-settles": Code(_SCALER, "The loss scale keeps returning to one that overflows."),
    "scaler-not-saved": Code(_SCALER, "The checkpoint leaves out the scaler."),
    "resume-differs": Code(_SCALER, "A resumed run differs from an uninterrupted one."),
    "ranks-diverge": Code(_SCALER, "Ranks disagree on skips, the loss scale or the weights."),
    "scheduler-on-skip": Code(
        _SCALER, "The learning rate advances on a skipped update.", "warning"
    ),
    "ema-on-skip": Code(_SCALER, "A moving average advances on a skipped update.", "warning"),
    "out-of-memory": Code(COST_CHECKS, "The step does not fit the GPU."),
    "memory-limit": Code(COST_CHECKS, "The peak is above the limit that was set."),
    "memory-ratio": Code(COST_CHECKS, "The mode saves less memory than was required."),
    "more-memory": Code(COST_CHECKS, "The mode needs more memory than FP32.", "warning"),
    "limit-not-checked": Code(COST_CHECKS, "A limit that was set could not be checked.", "warning"),
    "no-speedup": Code(COST_CHECKS, "The mode is not as fast as expected."),
    "small-batch": Code(COST_CHECKS, "The step is bound by kernel-launch overhead.", "info"),
    "slow-data-loader": Code(COST_CHECKS, "Loading data takes longer than the step.", "warning"),
    "channels-first": Code(COST_CHECKS, "Convolutions would be faster in channels_last.", "info"),
    "fp16-is-faster": Code(COST_CHECKS, "This GPU runs float16 faster than bfloat16.", "info"),
    "attention-fallback": Code(COST_CHECKS, "Attention does not use a fused kernel.", "info"),
    "unaligned-dimension": Code(
        COST_CHECKS, "A dimension's size slows the Tensor Cores.", "warning"
    ),
    "full-precision-matmul": Code(COST_CHECKS, "A matmul or convolution runs in FP32.", "warning"),
    "no-tensor-core-kernel": Code(COST_CHECKS, "An op has no Tensor Core kernel.", "info"),
    "unpriced-op": Code(COST_CHECKS, "The cost model cannot estimate an op.", "warning"),
    "data-dependent-step": Code(COST_CHECKS, "The step's ops depend on its data.", "info"),
    "speed-regression": Code(COST_CHECKS, "The step is slower than in the baseline."),
    "memory-regression": Code(COST_CHECKS, "The step needs more memory than in the baseline."),
}
COST_CODES = {name for name, code in CODES.items() if code.checks == COST_CHECKS}

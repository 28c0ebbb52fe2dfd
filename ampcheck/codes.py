"""The names of the checks and of their findings. Users' files depend on them, so they are stable.

Each finding's code has a section in docs/findings.md.
"""

CHECKS = ("runs", "parity", "gradients", "scaler", "outputs", "memory", "speed", "tensor_cores")
LOAD = "load"
"""Stands for the check in the result of a module that could not be loaded."""

_BY_CHECK = {
    "runs": """
        forward-overflow flushed-to-zero not-finite banned-op constant-overflow missing-kernel
        dtype-mismatch device-mismatch half-parameters scaler-order step-raises epsilon-vanishes
        wrong-device-type autocast-unused autocast-lost-in-thread rank-failed low-headroom
        batchnorm-in-half ran-eagerly emulated-bf16""",
    "parity, gradients and outputs": """
        precision-loss gradient-underflow backward-overflow lost-updates stale-weight-cache
        differs-from-fp32 near-ties inconclusive attention-mask fp8-scale""",
    "scaler": """
        no-scaler direct-step unscaled-loss backward-ignores-scale scaled-gradients-changed
        scale-dependent overflow-hidden overflow-not-skipped overflow-leaks raises-on-overflow
        gradients-not-cleared scaler-rebuilt no-backoff no-growth scale-collapse
        scale-never-settles scaler-not-saved resume-differs ranks-diverge scheduler-on-skip
        ema-on-skip""",
    "memory, speed and tensor_cores": """
        out-of-memory memory-limit memory-ratio no-speedup small-batch slow-data-loader
        channels-first unaligned-dimension full-precision-matmul no-tensor-core-kernel unpriced-op
        data-dependent-step fp16-is-faster attention-fallback more-memory limit-not-checked""",
    "a baseline": "speed-regression memory-regression",
}
CODES = tuple(code for codes in _BY_CHECK.values() for code in codes.split())

"""Explains an exception that is raised under AMP, and says how to fix it."""

import re

from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.wording import explain_blame
from ampcheck.hooks.op_names import usual_name
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.inspecting import analysis_of_step
from ampcheck.run.record import DEVICE_MISMATCH, Crash, Run, SiteKind
from ampcheck.verdict import Finding

# Each entry is a pattern for the exception's message, a finding code and a fix. The first pattern
# that matches is used.
_KNOWN = [
    (
        r"unsafe to autocast",
        "banned-op",
        "Pass the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, and remove the "
        "sigmoid before it.",
    ),
    (
        DEVICE_MISMATCH,
        "device-mismatch",
        "Create the tensor on the same device as the others (device=x.device), register it as a "
        "buffer, or move it to the device that the op expects.",
    ),
    (
        r"cannot be converted to type \S+ without overflow",
        "constant-overflow",
        "Take the constant from the tensor's dtype: torch.finfo(x.dtype).min or .max.",
    ),
    (
        r"unscale\w*\" not implemented for 'Complex",
        "missing-kernel",
        "GradScaler cannot unscale complex gradients. Store each such parameter as a real tensor "
        "with a last dimension of 2, and call torch.view_as_complex on it in forward; or use bf16.",
    ),
    (
        r"unscale FP16 gradients|unscale\w*\" not implemented",
        "half-parameters",
        "Keep the parameters in float32 and let autocast cast them: remove .half() from the "
        "model, or call .float() on the parameters that train.",
    ),
    (
        r"has already been called .*since the last update|being called after step",
        "scaler-order",
        "For each update call scale(loss).backward(), then unscale_() at most once, then step(), "
        "and after the last optimizer's step call scaler.update().",
    ),
    (
        r"_scale is None|No inf checks were recorded|Closure use is not currently supported",
        "scaler-order",
        "Call scaler.scale(loss).backward() before scaler.step(optimizer), without a closure, and "
        "call scaler.update() only after a scaler.step() whose optimizer had gradients.",
    ),
    (
        r"non-finite, so it cannot be clipped",
        "raises-on-overflow",
        "Remove error_if_nonfinite=True. Overflows are normal with a GradScaler, which skips "
        "those updates.",
    ),
    (
        r"only supported on CUDA devices with compute capability|Ampere GPUs or newer",
        "step-raises",
        "This GPU is too old for the op. Check a newer profile, such as h100, or leave the op out "
        "on this GPU.",
    ),
    (
        r"FlashAttention only support fp16 and bf16",
        "dtype-mismatch",
        "flash_attn ignores autocast, and a norm or a rotary table in FP32 leaves its inputs in "
        "FP32. Cast the queries, keys and values to one 16-bit dtype, as with q.to(v.dtype).",
    ),
    (
        r"unsupported ScalarType BFloat16",
        "missing-kernel",
        "NumPy has no bfloat16. Call .float() on the tensor before it goes to NumPy.",
    ),
    (
        r"cuFFT only|Unsupported dtype|not implemented for '|[Ll]ow precision dtypes|"
        r"unsupported ScalarType|No available kernel|Expected a floating point or complex tensor",
        "missing-kernel",
        "This op has no kernel for the dtype or size. Call .float() on its input, inside "
        "torch.autocast(device_type, enabled=False) if autocast would cast it back.",
    ),
    (
        r"Half|BFloat16|float16|same (?:d|scalar )?type|dtypes? match",
        "dtype-mismatch",
        "Give this op inputs of one dtype, as with y.to(x.dtype), or call .float() on them. Under "
        "autocast, some results are 16-bit and others FP32. In a custom autograd function, use "
        "torch.amp.custom_fwd and custom_bwd.",
    ),
]
_ABOUT_AUTOCAST = r",( or run it)? inside torch\.autocast\(.*?\)[^.]*| Under autocast, [^.]*\."
"""The parts of the fixes below and above that do not apply to code without autocast."""
_UNKNOWN = (
    "step-raises",
    "The step works in FP32, so look at the dtypes that reach this line. Call .float() on its "
    "inputs, or run it inside torch.autocast(device_type, enabled=False).",
)


def known_cause(crash: Crash) -> tuple[str, str] | None:
    """Returns the finding code and the fix for a recognised exception, or else None."""
    known = ((code, fix) for pattern, code, fix in _KNOWN if re.search(pattern, crash.message))
    return next(known, None)


def missing_update(run: Run, crash: Crash) -> str | None:
    """Returns the fix if an earlier pass unscaled its gradients, and then left out the update."""
    if "has already been called" not in crash.message or not (site := run.unscaled_in_vain):
        return None
    return (
        f"An earlier pass called unscale_() at {site}, and then went on to the next backward pass "
        "without scaler.update(). Call scaler.update() on that path too, before its `continue` "
        "or `return`."
    )


def explain_crash(experiment: Experiment, run: Run, crash: Crash) -> Finding:
    """Explains the exception that ended the run, or one that the user's code caught."""
    site = crash.site
    if crash.in_backward and crash.step is not None:
        site = analysis_of_step(experiment, run, crash.step).raised_at or site
    code, fix = known_cause(crash) or _UNKNOWN
    fix = missing_update(run, crash) or fix
    if run.casts_by_hand:
        fix = re.sub(_ABOUT_AUTOCAST, "", fix)
    is_unknown = code == "step-raises" and not (crash.is_hang or crash.is_out_of_memory)
    if is_unknown and crash.step is not None:
        # The user's own check for NaN may have raised it, such as `assert loss.isfinite()`.
        blame = analysis_of_step(experiment, run, crash.step).first_not_finite
        if blame and not blame.in_backward:
            return explain_blame(experiment.target.profile, run, blame)
    if code == "half-parameters":
        site = run.sites.get(SiteKind.CAST_TO_16_BITS, site)
    if crash.is_hang:
        code, fix = (
            "rank-failed",
            "Make sure that every rank calls the same collectives, even in a step that it skips.",
        )
    elif crash.is_death:
        fix = "Look at what the script tests just before it ends, such as a loss or a metric."
    elif crash.is_out_of_memory:
        code = "out-of-memory"
        fix = "Return smaller batches from make_data(), and set `batch_size` to your real size."
    return finding(run, code, site, crash.headline, fix, crash.op and usual_name(crash.op))

"""Turns the op that an inspector blamed into a message, with a fix that suits that op."""

import math
import re
from dataclasses import replace

import torch

from ampcheck.diagnosis.locate import finding
from ampcheck.hardware.modes import MODES
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import unsupported
from ampcheck.hooks.op_names import CAST
from ampcheck.hooks.sites import Site
from ampcheck.numerics.shadows.blame import MASKED, TF32, Blame
from ampcheck.numerics.shadows.origins import Origin
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import number, percent
from ampcheck.verdict import Finding

_MAKES_VALUES = r"arange|linspace|logspace|(new_)?(full|tensor)(_like)?"
_AUTOCAST_LOWERS = r"linear|matmul|einsum|conv|bmm|addm[mv]|attention|prelu|lstm|gru|rnn|tensordot"


def explain_blame(profile: Profile, run: Run, blame: Blame) -> Finding:
    """Returns the finding for an op that overflowed, underflowed or lost precision."""
    where = " in backward" if blame.in_backward else ""
    op, in_fp32, bf16 = _subject(blame.op), _in_fp32(run, blame), _or_bf16(profile, run)
    if blame.dtype.startswith("float8"):
        return _badly_scaled(run, blame, where)
    if blame.kind == "overflow":
        limit = number(torch.finfo(getattr(torch, blame.dtype)).max)
        code = "backward-overflow" if blame.in_backward else "forward-overflow"
        value = number(blame.value) if blame.value else "a value that is not finite"
        message = f"{op} produced {value}{where}, and {blame.dtype} ends at {limit}."
        if run.uses_scaler and not blame.in_backward:
            message += " Loss scaling cannot help a forward pass."
        fix = f"{in_fp32}; or scale its inputs down first{bf16}."
        if blame.in_backward:  # After a mere .float(), the cast's own backward would overflow.
            fix = (
                "A gradient has the dtype of its tensor, so keep this op and the layers that make "
                f"its inputs in FP32; or scale the loss down{bf16}."
            )
    elif blame.kind == "flush":
        code = "flushed-to-zero"
        message = (
            f"{_quoted(op)} gives 0 in {blame.dtype} where FP32 gives {number(blame.value)}, and "
            f"`{blame.magnified_by}` then makes that infinite or NaN."
        )
        fix = f"{in_fp32}; or use an epsilon that {blame.dtype} can hold"
        # bfloat16 has even less precision, so it cannot help a cancellation.
        fix += "." if blame.cancelled_at else f"{bf16}."
    elif blame.kind == "underflow":
        code = "gradient-underflow" if blame.in_backward else "flushed-to-zero"
        values = "gradients" if blame.in_backward else "values"
        message = (
            f"The {values} here are at most {number(blame.value)}, and underflow in {blame.dtype}."
        )
        fix = f"{in_fp32}{bf16}."
    else:
        code, message, fix = "precision-loss", _rounding(blame, op, where), f"{in_fp32}."
    return _in_the_wrong_dtype(run, blame, finding(run, code, blame.site, message, fix, blame.op))


def _badly_scaled(run: Run, blame: Blame, where: str) -> Finding:
    """Returns the finding for values that overflow or underflow in a cast to FP8."""
    info = torch.finfo(getattr(torch, blame.dtype))
    loss = f"{percent(blame.error)} of them" if blame.error < MASKED else "them"
    message = (
        f"Values of up to {number(blame.value)} are cast to {blame.dtype}{where}, whose range is "
        f"{number(info.smallest_normal)} to {number(info.max)}. The {blame.kind} loses {loss}."
    )
    fix = (
        "The scale does not fit these values. Choose it so that the tensor's largest value "
        f"becomes {number(info.max)}, "
        "and pass the inverse scale to the matmul. If a few outliers are far larger than the "
        "rest, scale each row separately, or leave this layer in bf16."
    )
    return finding(run, "fp8-scale", blame.site, message, fix, blame.op)


def _subject(op: str) -> str:
    return op.capitalize() if op == CAST else op


def _quoted(op: str) -> str:
    """Puts an op's name in backticks, since many read as English words: add, sum, long."""
    return op if " " in op else f"`{op}`"


def _rounding(blame: Blame, op: str, where: str) -> str:
    size = f"an error of {percent(blame.error)}" if blame.error < MASKED else "inf or NaN"
    rounded = f"{_quoted(op)} gives a result in {blame.dtype}{where}"
    values = TF32 if blame.dtype == TF32 else "16-bit"
    if blame.cancelled_at:
        return (
            f"{rounded}. `{blame.magnified_by}` at {blame.cancelled_at} then cancels nearly equal "
            f"values, which leaves {size}."
        )
    if blame.magnified_by:
        return f"{rounded}. With so few digits, `{blame.magnified_by}` later ends up with {size}."
    gives = f"{_quoted(op)} on {values} values{where} gives {size}"
    return f"{gives}, although its inputs agree with FP32."


def _in_fp32(run: Run, blame: Blame) -> str:
    """Returns the advice on how to compute this op in FP32, without a final full stop."""
    if blame.op == "cdist":
        return (
            'Pass compute_mode="donot_use_mm_for_euclid_dist" and float32 inputs, since cdist '
            "otherwise subtracts the results of a matmul"
        )
    if blame.dtype == TF32:
        return 'Call torch.set_float32_matmul_precision("highest") around this op and its backward'
    is_modes_cast = blame.is_modes_cast or blame.site.file is None
    if blame.op == CAST and is_modes_cast and run.plan.mode.casts_model:
        return (
            "Keep the weight, buffer or input that this line uses in float32 when the model is cast"
        )
    if blame.op == CAST and not blame.in_backward:
        return f"Remove this cast to {blame.dtype}, or cast to float32"
    if re.fullmatch(_MAKES_VALUES, blame.op):
        return "Create this tensor with dtype=torch.float32"
    if run.sharding.policy and (blame.cancelled_at or re.search(_AUTOCAST_LOWERS, blame.op)):
        return (
            "FSDP's policy gives this layer 16-bit weights. Shard it separately with no mixed "
            "precision policy, and give it float32 inputs"
        )
    if blame.cancelled_at:
        outside = "" if run.casts_by_hand else "inside torch.autocast(..., enabled=False) and "
        return (
            f"Compute this and its inputs in float32, {outside}"
            "with no cast to 16 bits, since .float() on a rounded value comes too late"
        )
    if not re.search(_AUTOCAST_LOWERS, blame.op):
        return f"Compute this in float32, by calling .float() on the input of {_quoted(blame.op)}"
    if run.casts_by_hand:
        return "Compute this in float32, by calling .float() on its layer and its inputs"
    return "Compute this in float32, inside torch.autocast(..., enabled=False)"


def _or_bf16(profile: Profile, run: Run) -> str:
    if run.plan.mode.dtype != "float16" or unsupported(profile, MODES["bf16"]):
        return ""
    return f"; or {'run' if run.plan.infers else 'train'} in bf16"


def _in_the_wrong_dtype(run: Run, blame: Blame, cause: Finding) -> Finding:
    """Moves the finding to a nested autocast region if that region chose the wrong dtype.

    A nested region that names no dtype can get float16, although the step uses another dtype.
    """
    dtype = run.plan.mode.dtype
    for region, site in run.regions.items():
        if region.enabled and not region.outermost and region.dtype == blame.dtype != dtype:
            message = (
                f"This autocast region computes in {blame.dtype}, although the step uses {dtype}. "
                f"{cause.message}"
            )
            fix = (
                f"Give the region the step's dtype: torch.autocast(..., dtype=torch.{dtype}). In a "
                "custom autograd function, torch.amp.custom_fwd and custom_bwd do that for you."
            )
            return finding(run, cause.code, site, message, fix, blame.op)
    return cause


def explain_offset(run: Run, blame: Blame) -> Finding:
    """Explains an op that rounds away the small differences between values with a large offset."""
    spacing = percent(torch.finfo(getattr(torch, blame.dtype)).eps)
    message = (
        f"{_subject(blame.op)} rounds to {blame.dtype}, in which neighbouring numbers are up to "
        f"{spacing} apart. These values share a large offset and vary by only about that much, so "
        "rounding removes their variation."
    )
    fix = f"{_in_fp32(run, blame)}; or add the offset afterwards, in float32."
    return finding(run, "precision-loss", blame.site, message, fix, blame.op)


def attention_mask(run: Run) -> Finding | None:
    """Returns a finding if the run used a mask that cuDNN treats unlike other backends."""
    if site := run.sites.get(SiteKind.MISREAD_ATTENTION_MASK):
        message = "cuDNN's attention reads this float32 mask as if it had the queries' dtype."
        return finding(run, "attention-mask", site, message, "Pass mask.to(query.dtype).")
    if site := run.sites.get(SiteKind.EMPTY_ATTENTION_ROWS):
        message = (
            "The step depends on an attention row whose mask is all False. The other backends "
            "return zeros for such a row, but cuDNN lets it attend to every key (recorded with "
            "torch 2.11)."
        )
        fix = (
            "Zero the output of such rows yourself, or leave them out of the loss; or call "
            "torch.backends.cuda.enable_cudnn_sdp(False)."
        )
        return finding(run, "attention-mask", site, message, fix)
    return None


def direct_step(run: Run, site: Site) -> Finding:
    """Returns the finding for an `optimizer.step()` that bypasses the scaler."""
    return finding(
        run,
        "direct-step",
        site,
        "The optimizer is stepped directly. Only scaler.step() makes sure that its gradients are "
        "unscaled, and skips an update whose gradients overflowed.",
        "Call scaler.step(optimizer) in place of optimizer.step().",
    )


def explain_origin(profile: Profile, run: Run, origin: Origin) -> Finding:
    """Explains the op that first produced inf or NaN, and says if FP32 would have avoided it."""
    when = f"At step {origin.step}, " if run.sizes and not run.is_call else ""
    op = f"{origin.op} in backward" if origin.in_backward else origin.op
    value = "NaN" if math.isnan(origin.value) else str(origin.value)
    if origin.in_fp32 is not None and math.isfinite(origin.in_fp32):
        blame = Blame(
            kind="overflow",
            op=origin.op,
            site=origin.site,
            dtype=origin.dtype,
            in_backward=origin.in_backward,
            value=origin.in_fp32,
        )
        cause = explain_blame(profile, run, blame)
        seen = f"{when}{op} gave {value} in {origin.dtype}."
        return replace(cause, message=f"{seen} FP32 would have held its {number(origin.in_fp32)}.")
    if origin.was_given:
        message = (
            f"{when}{op} was given an input that already held inf or NaN, and no earlier op "
            "produced that value."
        )
        fix = "Check this step's batch, and the weights that were loaded."
    else:
        in_fp32 = "The op works in place, so whether FP32 would have held the value is unknown."
        if origin.in_fp32 is not None:
            in_fp32 = "FP32 gives the same from these inputs."
        message = f"{when}{op} gave {value}, and is the first op to do so. {in_fp32}"
        fix = (
            "Check this op's inputs in that step for a division by zero, the log or root of zero, "
            "a mean over no elements, or a softmax over a fully masked row."
        )
    return finding(run, "not-finite", origin.site, message, fix, origin.op)

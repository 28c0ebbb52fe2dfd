"""Verdicts that several checks give alike."""

from typing import Any

from ampcheck.compare.experiment import Runs
from ampcheck.records.run import Crash, Run
from ampcheck.verdict import Finding, Outcome, Verdict


def verdict(runs: Runs, outcome: Outcome, reason: str, *findings: Finding, **data: Any) -> Verdict:
    return Verdict(
        outcome=outcome, reason=reason, evidence=runs.evidence, findings=findings, **data
    )


def when(crash: Crash) -> str:
    return "before the first step" if crash.step is None else f"at step {crash.step}"


def broken_in_fp32(runs: Runs, reference: Run) -> Verdict:
    """What goes wrong without AMP is no AMP fault, and leaves nothing to compare with."""
    crash, broken = reference.crash, reference.not_finite
    if crash is None:
        assert broken is not None
        what = "the loss" if broken.what == "loss" else broken.what
        reason = f"In plain FP32 too, {what} is {broken.value} at step {broken.step}."
        return verdict(runs, "error", f"{reason} That is not an AMP fault.")
    if crash.is_bad_input:
        return verdict(runs, "error", crash.message)
    if crash.is_out_of_memory:
        reason = (
            "The FP32 reference ran out of memory. Check the numerics on a small Case of the same "
            "code, and set this one's `checks` to memory, speed and tensor_cores."
        )
        return verdict(runs, "error", reason)
    place = f" ({crash.site})" if crash.site.file else ""
    reason = f"The case fails in plain FP32 too, {when(crash)}{place}: {crash.headline}"
    return verdict(runs, "error", reason)

"""Verdicts that several checks give alike."""

from typing import Any

from ampcheck.compare.experiment import Experiment
from ampcheck.records.run import Crash, Run
from ampcheck.verdict import Finding, Outcome, Verdict

WRITTEN_FOR_CUDA = "The step is written for CUDA."
WRITTEN_FOR_BF16 = "The step asks for bfloat16 and uses no enabled scaler."


class Blocked(Exception):
    """The step raises, so a check cannot look. `verdict` stands where `runs` cannot say why."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def verdict(
    experiment: Experiment, outcome: Outcome, reason: str, *findings: Finding, **data: Any
) -> Verdict:
    return Verdict(
        outcome=outcome, reason=reason, evidence=experiment.evidence, findings=findings, **data
    )


def when(crash: Crash) -> str:
    return "before the first step" if crash.step is None else f"at step {crash.step}"


def broken_in_fp32(experiment: Experiment, reference: Run) -> Verdict:
    """What goes wrong without AMP is no AMP fault, and leaves nothing to compare with."""
    crash, broken = reference.crash, reference.not_finite
    if crash is None:
        assert broken is not None
        what = "the loss" if broken.what == "loss" else broken.what
        reason = f"In plain FP32 too, {what} is {broken.value} at step {broken.step}."
        return verdict(experiment, "error", f"{reason} That is not an AMP fault.")
    if crash.is_bad_input:
        return verdict(experiment, "error", crash.message)
    if crash.is_out_of_memory:
        reason = (
            "The FP32 reference ran out of memory. Check the numerics on a small Case of the same "
            "code, and set this one's `checks` to memory, speed and tensor_cores."
        )
        return verdict(experiment, "error", reason)
    place = f" ({crash.site})" if crash.site.file else ""
    reason = f"The case fails in plain FP32 too, {when(crash)}{place}: {crash.headline}"
    return verdict(experiment, "error", reason)

"""Runs the script of `ampcheck run`, and writes its summary. A single run gives no verdicts."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from ampcheck.diagnosis.crashes import known_cause
from ampcheck.diagnosis.headroom import headroom_warnings
from ampcheck.diagnosis.locate import finding
from ampcheck.diagnosis.not_finite import explain_low_scale
from ampcheck.diagnosis.overflows import overflow_warnings
from ampcheck.diagnosis.unused_precision import explain_emulation, explain_unused_precision
from ampcheck.diagnosis.wording import explain_origin
from ampcheck.drivers.lacking import lacking_library
from ampcheck.drivers.processes.worker import Worker
from ampcheck.drivers.sandbox.redirection import stale_read
from ampcheck.drivers.sandbox.stale_reads import stale_read_message
from ampcheck.drivers.script.as_written import AsWritten, Tally
from ampcheck.drivers.script.checkpoint import NearOverflow
from ampcheck.drivers.script.stage import Stage
from ampcheck.errors import own_fault
from ampcheck.hardware.profile import Profile
from ampcheck.hardware.support import unsupported
from ampcheck.numerics.overflow_handling import LOWEST_USABLE_SCALE
from ampcheck.numerics.shadows.origins import Origins
from ampcheck.performance.advice import unaligned_sizes
from ampcheck.performance.cost.shares import shares
from ampcheck.performance.estimates import Estimate
from ampcheck.performance.tracing import TraceProbe, priced_as
from ampcheck.report.text import printable
from ampcheck.run.record import Run, SiteKind
from ampcheck.text import listed, number
from ampcheck.verdict import Finding

_FIND_THE_CAUSE = "Run `pytest --ampcheck-script`, which finds the op and the line."


class Account(NamedTuple):
    status: int
    lines: list[str]
    """The summary to print."""
    lacks: str | None
    """The compiled library for want of which the script failed, if that has a stand-in."""


@dataclass(frozen=True)
class AccountedRun:
    """The job that runs a script as written."""

    stage: Stage

    def __call__(self, worker: Worker) -> Account:
        settings = self.stage.settings
        steps = settings.steps if settings.is_set("steps") else None
        timeout = settings.timeout if steps or settings.is_set("timeout") else None
        at_start: list[Finding] = []

        def tell_at_once(run: Run, tensors: list[NearOverflow]) -> None:
            at_start.extend(explain_strained(run, tensors))
            for each in at_start:
                print(printable(f"ampcheck: {each.message}"), file=sys.stderr, flush=True)

        def finish(tally: Tally) -> NoReturn:
            worker.finish(self._summary(worker, tally, at_start))

        with self.stage.entered(worker) as device:
            probe, origins = TraceProbe().open(device, regions={}), Origins.from_step(0)
            script = AsWritten(
                self.stage.source,
                worker.sandbox,
                probe,
                origins,
                steps,
                timeout,
                tell_at_once,
                finish,
            )
            tally = script.run()
        return self._summary(worker, tally, at_start)

    def _summary(self, worker: Worker, tally: Tally, at_start: list[Finding]) -> Account:
        profile, source = self.stage.profile, self.stage.source
        facts, findings = account(tally, profile)
        # Faults come before warnings and advice.
        findings = sorted([*at_start, *findings], key=lambda each: each.severity != "error")
        if worker.sandbox and (stale := stale_read()):
            facts["error"], tally.status = stale_read_message(stale), tally.status or 1
        lines = [
            f"ampcheck: on a virtual {profile.name}, {source.path.name} {tally.ending}.",
            *(line_of(label, text) for label, text in facts.items()),
            *(
                [line for each in findings for line in _describe(each)]
                or [line_of("findings", "none")]
            ),
        ]
        return Account(tally.status, lines, lacking_library(tally.run, self.stage.stand_ins))


def line_of(label: str, text: str) -> str:
    return f"  {label:<10} {text}"


def _describe(finding: Finding) -> Iterator[str]:
    place = f" {Path(finding.file).name}:{finding.line}" if finding.file else ""
    place += f" in {finding.module}" if finding.module else ""
    yield line_of(finding.severity, f"{finding.code}{place}: {finding.message}")
    yield line_of("", f"Fix: {finding.fix}")


def account(tally: Tally, profile: Profile) -> tuple[dict[str, str], list[Finding]]:
    """Returns the summary's lines by their labels, and the run's findings."""
    run, facts = tally.run, {}
    origins = [explain_origin(profile, run, origin) for origin in run.inspection or []]
    findings = [*origins, *_crash_findings(tally)]
    if run.crash is not None and run.crash.unsimulated:
        facts["not simulated"] = f"{run.crash.unsimulated} ({run.crash.site}). Use a real GPU."
    if run.crash is not None and run.crash.is_ours:
        facts["error"] = own_fault(run.crash.headline, run.crash.traceback)
    if tally.stopped_by is not None:
        facts["error"] = f"{tally.stopped_by} {tally.stopped_by.remedy}"
    if run.stand_ins:
        facts["stand-ins"] = listed(sorted(run.stand_ins), 8)
    if not tally.steps:
        return facts | {"updates": "none: no optimizer stepped"}, findings
    facts |= _numerics(tally)
    findings += _numeric_findings(tally)
    if run.dtypes and (reason := unsupported(profile, run.plan.mode)):
        facts["precision"] += f". {reason}"
        findings.append(explain_emulation(run, profile))
    elif tally.probed is None:
        facts["cost"] = "not estimated, because fewer than two updates were taken"
    else:
        estimate = Estimate(tally.probed, profile, priced_as(run.plan.mode, tally.probed))
        facts |= _costs(estimate)
        if run.dtypes:
            findings += unaligned_sizes(estimate, shares(estimate.trace, profile, estimate.mode))
        findings += estimate.caveats()
    return facts, findings


def explain_strained(run: Run, tensors: list[NearOverflow]) -> Iterator[Finding]:
    """Yields findings for the loaded tensors that are not finite, or close to overflowing."""
    if not_finite := [each for each in tensors if not math.isfinite(each.largest)]:
        names = listed([each.name for each in not_finite], 8)
        message = f"These tensors are not finite even before the first step: {names}."
        fix = "Resume from an earlier checkpoint: the fault happened before this one was saved."
        yield finding(run, "not-finite", not_finite[0].site, message, fix)
    if close := [each for each in tensors if math.isfinite(each.largest)]:
        close.sort(key=lambda each: -each.largest)
        sizes = [f"{each.name} ({number(each.largest)} in {each.dtype})" for each in close]
        message = (
            f"These tensors are close to overflowing before the first step: {listed(sizes, 8)}."
        )
        fix = "Keep their modules in float32 with ampcheck.keep_fp32, or use bf16."
        yield finding(run, "low-headroom", close[0].site, message, fix)


def _numerics(tally: Tally) -> dict[str, str]:
    run, skipped = tally.run, [str(step) for step in tally.skipped]
    at = f" (step{'s' * (len(skipped) > 1)} {listed(skipped, 8)})" if skipped else ""
    scale = f"loss scale {number(run.final_scale)}" if run.final_scale else "no loss scaling"
    eagerly = "; torch.compile simulated" if SiteKind.COMPILE in run.sites else ""
    return {
        "precision": f"{' and '.join(sorted(run.dtypes)) or 'float32'}, {scale}{eagerly}",
        "updates": f"{tally.steps:,}, of which {len(skipped):,} skipped{at}",
        "overflows": f"{tally.overflows:,} (simulated)",
    }


def _costs(estimate: Estimate) -> dict[str, str]:
    memory = estimate.memory
    fit = "" if estimate.fits else f"; does not fit in {estimate.capacity_mib:,.0f} MiB"
    idle = "; too small to keep the GPU busy" if estimate.time.too_small else ""
    return {
        "memory": f"peak {memory.peak_mib:,.0f} MiB, {memory.device_mib:,.0f} MiB on the device "
        f"(estimated, ±{memory.error:.0%}){fit}",
        "speed": f"{estimate.time.step_ms:,.1f} ms an update "
        f"(estimated, ±{estimate.time_error:.0%}){idle}",
    }


def _crash_findings(tally: Tally) -> Iterator[Finding]:
    crash = tally.run.crash
    if crash is not None and not crash.excuse and (cause := known_cause(crash)):
        yield finding(tally.run, cause[0], crash.site, crash.headline, cause[1])


def _numeric_findings(tally: Tally) -> Iterator[Finding]:
    run, backward = tally.run, tally.run.sites.get(SiteKind.BACKWARD)
    if (broken := tally.not_finite) and not run.inspection:
        what = "The loss" if broken.what == "loss" else broken.what
        message = f"{what} is {broken.value} at step {broken.step}."
        yield finding(run, "not-finite", backward, message, _FIND_THE_CAUSE)
    # After a value that is not finite, a collapse is only that fault's consequence.
    if run.final_scale is not None and run.final_scale < LOWEST_USABLE_SCALE and not run.inspection:
        yield explain_low_scale(run, tally.steps - 1, run.final_scale, run.scalers[0].site)
    if not run.dtypes:
        yield replace(explain_unused_precision(run, "cuda"), severity="info")
    elif "float16" in run.dtypes and not run.uses_scaler:
        message = "The script trains in float16 with no enabled GradScaler."
        fix = "Call scaler.scale(loss).backward(), scaler.step(optimizer) and scaler.update()."
        yield finding(run, "no-scaler", backward, message, fix, severity="warning")
    if run.dtypes == {"float16"} and not broken:
        yield from headroom_warnings(run)
    yield from overflow_warnings(run)

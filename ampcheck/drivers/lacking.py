"""Tells whether a run on a virtual GPU has failed for want of a library that has a stand-in."""

from collections.abc import Callable, Iterable

from ampcheck.integrations.stand_ins.packages import library_named_in
from ampcheck.run.record import Run


def lacking_library(
    run: Run, provided: Iterable[str], in_fp32: Callable[[], Run] | None = None
) -> str | None:
    """Returns that library. `in_fp32` makes an FP32 run of one step, where that is possible.

    A fallback that fails only in 16 bits is a fault of the code, which a stand-in would hide.
    """
    crash = run.crash
    if crash is None or crash.step not in (None, 0):
        return None
    last_lines = crash.traceback.splitlines()[-3:]
    library = library_named_in([crash.message, crash.unsimulated or "", *last_lines], provided)
    is_in_any_mode = crash.unsimulated or not run.plan.mode.is_16_bit or "Import" in crash.kind
    if library and (is_in_any_mode or (in_fp32 and crash.is_like(in_fp32().crash))):
        return library
    return None

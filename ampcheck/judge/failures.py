"""Measures what goes wrong in the mode but not in FP32.

`ending_rows` has what ends a run: an exception, or a loss, weight or output that is inf or NaN.
`event_rows` has what the code survives: a logged value or a variable that is inf or NaN, an
exception that it catches, an overflow inside NumPy, and an infinity that makes it skip a batch.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ampcheck.judge import floors
from ampcheck.judge.reads import step_to_inspect
from ampcheck.judge.state import changed_elements
from ampcheck.judge.table import Row, Subject, Test, when
from ampcheck.run.observations import Kind, Observation
from ampcheck.run.record import Crash, Event, Run
from ampcheck.text import number


def _happened(kind: Kind, test: Test, subject: Subject, step: int, seen: str) -> Row:
    floor = floors.HALF_LOST
    return Row(kind=kind, subject=subject, test=test, error=1, floor=floor, step=step, seen=seen)


def ending_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Yields the row of a run that ended early. It is not compared if the reference did too."""
    if crash := run.crash:
        raises = "It raises" if run.is_call else f"The step raises {moment_of(crash)}"
        seen = crash.message if crash.is_death else f"{raises}: {crash.headline}"
        row = _happened(Kind.LOSS, Test.EVENT, Subject("the step"), crash.step or 0, seen)
    elif found := run.not_finite:
        state = "NaN" if found.value != found.value else "infinite"
        if found.what == "loss":
            expected = "".join(map(number, reference.losses[found.step : found.step + 1]))
            seen = f"The loss is {state} at step {found.step} (FP32 gives {expected})"
        else:
            moment = f" {'at' if run.plan.infers else 'after'} step {found.step}"
            seen = f"{found.what} is {state}{'' if run.is_call else moment}, but finite in FP32"
        row = _happened(Kind.LOSS, Test.NON_FINITE, Subject(found.what), found.step, seen)
    else:
        return
    # A tensor on the wrong device breaks an FP32 run on that GPU too, and is still a fault.
    is_of_the_gpu = any(each.crash and each.crash.is_device_mismatch for each in (run, reference))
    is_shared = reference.is_broken and not is_of_the_gpu
    yield replace(row, is_final=True, why_not="FP32 fails too" if is_shared else "")


def moment_of(crash: Crash) -> str:
    return "before the first step" if crash.step is None else f"at step {crash.step}"


def event_rows(run: Run, reference: Run, mixed: Run) -> Iterator[Row]:
    """Yields a row for the first time that each of these happens on each rank."""
    found = set()
    for find in _non_finite_reads, _harmful_events, _non_finite_variables:
        for rank, (own, expected) in enumerate(zip(run.ranks, reference.ranks, strict=True)):
            for row in find(own, expected):
                row = replace(row, subject=row.subject._replace(rank=rank))
                if row.key not in found:
                    found.add(row.key)
                    yield row


def may_have_events(run: Run) -> bool:
    """Whether `event_rows` could yield anything, which is known without a reference."""
    reads = (seen for own in run.ranks for seen in own.reads.values())
    has_non_finite_read = not all(seen.is_finite for seen in reads)
    return has_non_finite_read or any(own.events or _not_finite_state(own) for own in run.ranks)


def _non_finite_reads(run: Run, reference: Run) -> Iterator[Row]:
    usual: dict[object, list[Observation]] = {}
    for key, expected in reference.reads.items():
        usual.setdefault((key.step, key.site), []).append(expected)
    for key, seen in run.reads.items():
        if seen.is_finite:
            continue
        subject = Subject(key.name, key.site)
        if (key.step or 0) > reference.steps:
            yield Row(kind=Kind.READ, subject=subject, why_not="the FP32 run ended before it")
        elif not any(_is_alike(seen, each) for each in usual.get((key.step, key.site), [])):
            state = "NaN" if seen.has_nan else "infinite"
            told = f"{when(key.step)}, {subject} is {state}, but it is finite in FP32"
            yield _happened(Kind.READ, Test.NON_FINITE, subject, step_to_inspect(key, run), told)


def _is_alike(seen: Observation, expected: Observation) -> bool:
    """Whether FP32's value matches the non-finite one. A mask matches an inf, but not a NaN."""
    if seen.has_nan and not seen.is_number:
        return expected.has_nan
    return not expected.is_finite or any(expected.masked)


def _not_finite_state(run: Run) -> list[str]:
    """Returns the names of the non-finite state outside the model.

    A weight or a buffer that is not finite would already have ended the run.
    """
    carried = (name for name, stored in run.state.items() if stored.is_carried)
    names = (name for name in carried if name in run.end and not run.state[name].is_the_models)
    return [name for name in names if not run.end[name].isfinite().all()]


def _non_finite_variables(run: Run, reference: Run) -> Iterator[Row]:
    for name in _not_finite_state(run):
        if name not in reference.end or reference.end[name].shape != run.end[name].shape:
            why_not = "it is infinite or NaN, and the FP32 run has no such tensor"
            yield Row(kind=Kind.VARIABLE, subject=Subject(name), why_not=why_not)
        elif not run.end[name][changed_elements(reference, name)].isfinite().all():
            step = run.steps - 1
            told = f"After step {step}, {name} is infinite or NaN, but finite in FP32"
            yield _happened(Kind.VARIABLE, Test.NON_FINITE, Subject(name), step, told)


def unusual_events(run: Run, reference: Run) -> list[Event]:
    """Returns the run's events that the FP32 reference does not have."""
    usual = {(event.what, event.site) for event in reference.events}
    return [event for event in run.events if (event.what, event.site) not in usual]


def _passes(run: Run, step: int) -> tuple[int, int]:
    return run.passes["forward", step], run.passes["backward", step]


def _harmful_events(run: Run, reference: Run) -> Iterator[Row]:
    """Yields the events that change what the code does.

    An exception from torch is harmless if the code then does the same work in another way.
    """
    reads = Counter(key.step for key in run.of_kind(Kind.READ))
    expected_reads = Counter(key.step for key in reference.of_kind(Kind.READ))
    for event in unusual_events(run, reference):
        step, crash = event.step, event.crash
        skips_work = step < run.plan.steps and _passes(run, step) != _passes(reference, step)
        skips_reads = reads[step] < expected_reads[step]
        if event.kind == "numpy":
            seen = f"NumPy warns of {event.what!r} at {event.site}, which it does not do in FP32"
        elif crash and (skips_work or skips_reads or not crash.is_from_torch):
            headline = crash.headline.rstrip(".")
            seen = f"the code catches an error that FP32 does not raise: {headline}"
        elif not crash and skips_work:
            seen = "the code skips work because of an inf or NaN, in a value that is finite in FP32"
        else:
            continue
        subject = Subject(event.what, event.site)
        yield _happened(Kind.READ, Test.EVENT, subject, step, f"{when(step)}, {seen}")

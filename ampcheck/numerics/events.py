"""Measures failures that happen in the mode but not in FP32, and that do not stop the code.

These are a logged value or a variable that is inf or NaN, an exception that the code catches, an
overflow inside NumPy, and an infinity that makes the code skip a batch. The error of each is 1 if
it happened and 0 if it did not.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from ampcheck.errors import NotTheCasesFault
from ampcheck.numerics import floors
from ampcheck.numerics.comparison import Comparison, Subject
from ampcheck.numerics.experiment import Experiment
from ampcheck.numerics.measure import Aspect, Measure
from ampcheck.numerics.reads import step_to_inspect, when
from ampcheck.numerics.state import changed_elements
from ampcheck.run.observations import Kind, Observation
from ampcheck.run.record import Event, Run

Found = Iterator[tuple[Subject, int, str]]
"""The events that were found, each as its subject, its step and a sentence that describes it."""


def event_measures(experiment: Experiment, comparison: Comparison) -> Iterator[Measure]:
    """Yields the measures of these events. The reference runs only if the mixed run has any."""
    if not any(map(_is_suspect, comparison.mixed.ranks)) or comparison.reference.is_broken:
        return

    def measure(kind: Kind, aspect: Aspect, find: Callable[[Run, Run], Found]) -> Measure:
        def firsts(run: Run) -> dict[Subject, tuple[int, str]]:
            found: dict[Subject, tuple[int, str]] = {}
            for rank, pair in enumerate(zip(run.ranks, comparison.reference.ranks, strict=True)):
                for subject, step, reason in find(*pair):
                    found.setdefault(subject._replace(rank=rank), (step, reason))
            return found

        seen = firsts(comparison.mixed)
        return Measure(
            experiment=experiment,
            comparison=comparison,
            kind=kind,
            aspect=aspect,
            errors=lambda run: dict.fromkeys(seen, 0.0) | dict.fromkeys(firsts(run), 1.0),
            floors=dict.fromkeys(seen, floors.MOST),
            describe=lambda part: seen[part.subject],
        )

    yield measure(Kind.READ, "not finite", _non_finite_reads)
    yield measure(Kind.READ, "event", _harmful_events)
    yield measure(Kind.STATE, "not finite", _non_finite_variables)


def _is_suspect(run: Run) -> bool:
    has_non_finite_read = not all(seen.is_finite for seen in run.of_kind(Kind.READ).values())
    return bool(run.events) or has_non_finite_read or bool(_not_finite_state(run))


def _non_finite_reads(run: Run, reference: Run) -> Found:
    usual: dict[object, list[Observation]] = {}
    for key, expected in reference.of_kind(Kind.READ).items():
        usual.setdefault((key.step, key.site), []).append(expected)
    for key, seen in run.of_kind(Kind.READ).items():
        if seen.is_finite or (key.step or 0) > reference.steps:
            continue
        if not any(_excuses(each, seen) for each in usual.get((key.step, key.site), [])):
            subject = Subject(key.name, key.site)
            state = "NaN" if seen.has_nan else "infinite"
            reason = f"{when(key.step)}, {subject} is {state}, but it is finite in FP32."
            yield subject, step_to_inspect(key, run), reason


def _excuses(expected: Observation, seen: Observation) -> bool:
    """Whether FP32's value explains the non-finite one. A mask explains an inf, but not a NaN."""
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


def _non_finite_variables(run: Run, reference: Run) -> Found:
    for name in _not_finite_state(run):
        if name not in reference.end or reference.end[name].shape != run.end[name].shape:
            continue
        if not run.end[name][changed_elements(reference, name)].isfinite().all():
            reason = f"After step {run.steps - 1}, {name} is infinite or NaN, but finite in FP32."
            yield Subject(name), run.steps - 1, reason


def unusual_events(run: Run, reference: Run) -> list[Event]:
    """Returns the run's events that the FP32 reference does not have."""
    usual = {(event.what, event.site) for event in reference.events}
    events = [event for event in run.events if (event.what, event.site) not in usual]
    for event in events:
        if event.crash and event.crash.excuse:
            raise NotTheCasesFault(event.crash.excuse)
    return events


def _passes(run: Run, step: int) -> tuple[int, int]:
    return run.passes["forward", step], run.passes["backward", step]


def _harmful_events(run: Run, reference: Run) -> Found:
    """Yields the events that change what the code does.

    An exception from torch is harmless if the code then does the same work in another way.
    """
    reads, expected = (
        Counter(key.step for key in each.of_kind(Kind.READ)) for each in (run, reference)
    )
    for event in unusual_events(run, reference):
        step, crash = event.step, event.crash
        takes_another_path = step < run.plan.steps and _passes(run, step) != _passes(
            reference, step
        )
        if event.kind == "numpy":
            seen = f"NumPy warns of {event.what!r} at {event.site}, which it does not do in FP32"
        elif crash and (
            takes_another_path or reads[step] < expected[step] or not crash.is_from_torch
        ):
            seen = (
                f"the code catches an error that FP32 does not raise: {crash.headline.rstrip('.')}"
            )
        elif not crash and takes_another_path:
            seen = "the code skips work because of an inf or NaN, in a value that is finite in FP32"
        else:
            continue
        yield Subject(event.what, event.site), step, f"{when(step)}, {seen}."

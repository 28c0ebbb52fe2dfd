"""Finds the largest step, up to the production size, that this machine can compare."""

from collections.abc import Iterator
from math import prod

import psutil

from ampcheck.cases.source import ScriptSource
from ampcheck.hardware.catalog import find_profile
from ampcheck.hardware.modes import FP32
from ampcheck.numerics.excerpt import Excerpt
from ampcheck.numerics.experiment import Experiment
from ampcheck.performance.cost.memory import live_peak
from ampcheck.performance.cost.rules import work_of
from ampcheck.performance.cost.trace import Trace
from ampcheck.performance.cost.work import Product
from ampcheck.performance.tracing import StepFailed
from ampcheck.run.growing import Shape
from ampcheck.run.record import Run
from ampcheck.run.work import nominal_seconds

_MEMORY_MULTIPLE = 4
"""How many times FP32's peak a run may need, since diagnosis keeps a shadow of each tensor."""
_TIME_MULTIPLE = 2
"""How many times FP32's work a run may need, since 16-bit arithmetic is simulated."""
_FEWEST_EXAMPLES = 2
"""BatchNorm refuses a single example."""
_TRIES = 3
"""The most runs to make. Each one that turns out too large has used up a `budget`."""


def at_full_size(experiment: Experiment) -> Excerpt:
    """Returns one update at the production size, or at the largest that could be reached.

    The result's own run says whether even that was too large.
    """
    shape, small = experiment.settings.production_shape, experiment.mixed.batch_shape
    if not isinstance(experiment.runner.source, ScriptSource):
        assert shape is not None
        shape = _within_limits(experiment, shape, small)
    for _ in range(_TRIES):
        excerpt = _at(experiment, shape)
        if not any(map(is_too_large, _runs(excerpt))):
            break
        current = shape or excerpt.mixed.batch_shape[:1]
        if not current or (shape := _cut(current, small, 8)) == current:
            break
    return excerpt


def _runs(excerpt: Excerpt) -> Iterator[Run]:
    yield excerpt.mixed
    if not excerpt.mixed.is_broken:
        yield excerpt.comparison.reference


def is_too_large(run: Run) -> bool:
    return run.crash is not None and (run.crash.is_out_of_memory or run.crash.is_cut_off)


def _at(experiment: Experiment, shape: Shape | None) -> Excerpt:
    first = experiment.mixed
    return Excerpt.of(
        experiment,
        experiment.runner.at_full_size(shape),
        steps=experiment.settings.steps if experiment.trains else 1,
        until_first_update=experiment.trains,
        initial_scale=first.plan.initial_scale,
    )


def _within_limits(experiment: Experiment, shape: Shape, small: Shape) -> Shape:
    """Cuts the shape until its trace fits the host's memory and the `budget`."""
    while True:
        executor = experiment.runner.at_full_size(shape).executor
        try:
            trace = executor.trace(find_profile("a100"), FP32).trace
        except StepFailed:
            return shape  # The run will show whether the step fails at this size.
        excess = _TIME_MULTIPLE * _seconds(trace) / experiment.settings.budget
        if experiment.target.profile.real and not experiment.target.profile.is_cpu:
            excess = live_peak(trace) * _MEMORY_MULTIPLE / experiment.target.profile.memory_bytes
        else:
            memory = psutil.virtual_memory().available
            excess = max(excess, live_peak(trace) * _MEMORY_MULTIPLE / memory)
        if excess <= 1 or (smaller := _cut(shape, small, excess)) == shape:
            return shape
        shape = smaller


def _seconds(trace: Trace) -> float:
    seconds = []
    for call in trace.calls:
        elements = sum(operand.elements for operand in (*call.inputs, *call.outputs))
        products = (kernel for kernel in work_of(call).kernels if isinstance(kernel, Product))
        seconds.append(nominal_seconds(1, elements, sum(product.flops for product in products)))
    return sum(seconds[number] for number in trace.steady_ops)


def _cut(shape: Shape, small: Shape, excess: float) -> Shape:
    """Returns a shape with less work. It cuts the batch first, since more faults need length."""
    fewest = min(_FEWEST_EXAMPLES, shape[0], *small[:1])
    if shape[0] > fewest:
        # Powers of two keep the result the same when the free memory changes a little.
        return max(fewest, shape[0] >> max(1, int(excess).bit_length())), *shape[1:]
    pairs = zip(shape[1:], small[1:], strict=False)
    halved = shape[0], *(max(length // 2, min(length, least)) for length, least in pairs)
    return halved if prod(halved) < prod(shape) else shape

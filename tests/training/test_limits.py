"""Sketches, and the limits that are built on them."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ampcheck.compare.comparison import CONTROL_MULTIPLE, Comparison
from ampcheck.instrument.sketch import WIDTH, checksum, norm, sketch

seeded = settings(derandomize=True, database=None, max_examples=40, deadline=None)
errors = st.floats(0, 10)


@seeded
@given(st.integers(1, 300), st.sampled_from([1, 64, 768, WIDTH - 1, 2048]), st.floats(0, 3))
def test_a_sketch_keeps_the_distance_between_tensors(rows, columns, offset):
    generator = torch.Generator().manual_seed(rows)
    one, step = torch.randn(2, rows, columns, generator=generator)
    step = step + offset * torch.randn(columns, generator=generator)
    assert norm(sketch(one + step) - sketch(one)) == pytest.approx(step.norm().item(), rel=0.15)


def test_a_sketch_keeps_the_length_of_a_uniform_change():
    for size in 5_000, 60_000, 600_000, 3_000_000:
        assert norm(sketch(torch.ones(size))) == pytest.approx(size**0.5, rel=0.15)


@seeded
@given(st.integers(0, 9999), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_checksum_sees_one_step_of_one_element(index, dtype):
    values = torch.ones(10_000, dtype=dtype)
    before = checksum(values)
    values[index] += torch.finfo(dtype).eps
    assert checksum(values) != before


@seeded
@given(st.one_of(errors, st.just(float("nan"))), errors, st.lists(errors, min_size=3, max_size=3))
def test_an_error_fails_only_past_its_floor_and_every_control(seen, floor, controls):
    made = []

    def lazily(steps):
        for error in controls:
            made.append(error)
            yield SimpleNamespace(error=error)

    mixed = SimpleNamespace(error=seen)
    comparison = SimpleNamespace(mixed=mixed, controls=lazily, retries=lambda _: iter([mixed]))
    deviation = Comparison.deviation(comparison, lambda run: {"x": run.error}, {"x": floor})
    assert deviation.fails == (not seen <= max(floor, CONTROL_MULTIPLE * max(controls)))
    assert bool(made) == (not seen <= floor)


def test_an_excess_that_does_not_show_again_is_no_failure():
    def runs(*errors):
        return lambda steps: (SimpleNamespace(error=error) for error in errors)

    comparison = SimpleNamespace(
        mixed=SimpleNamespace(error=0.5), controls=runs(0.01), retries=runs(0.4, 0.02)
    )
    assert not Comparison.deviation(comparison, lambda run: {"x": run.error}, {"x": 0.01}).fails

"""The rule itself, on runs that are written by hand. Nothing is trained."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ampcheck.hardware.modes import MODES
from ampcheck.hooks.sites import Site
from ampcheck.judge import table
from ampcheck.judge.compare import CONTROL_MULTIPLE, compare, judge
from ampcheck.judge.failures import ending_rows
from ampcheck.judge.losses import loss_rows
from ampcheck.judge.outputs import output_rows
from ampcheck.judge.reads import read_rows
from ampcheck.judge.table import Runs, Status
from ampcheck.run.observations import Key, Kind, observe_number
from ampcheck.run.plan import Plan
from ampcheck.run.record import Crash, NotFinite, Run

LINE = Site(file="model.py", line=7)
FLOOR = 8 * 2**-7
seeded = settings(derandomize=True, database=None, max_examples=200, deadline=None)


def run(losses=(1.0, 1.0), logged=(), **fields):
    observed = {Key(Kind.LOSS, step=n): observe_number(x) for n, x in enumerate(losses)}
    observed |= {Key(Kind.READ, "", n, 0, LINE): observe_number(x) for n, x in enumerate(logged)}
    steps = max(len(losses), len(logged))
    return Run(plan=Plan(mode=MODES["bf16"], steps=steps), steps=steps, observed=observed, **fields)


def off_by(error, **fields):
    return run((1.0, 1.0 + error), **fields)


def loss_row(error, **others):
    return compare(Runs(mixed=off_by(error), reference=run(), **others), loss_rows)[0]


def logged_row(seen, expected, **others):
    runs = Runs(mixed=run(logged=seen), reference=run(logged=expected), **others)
    return compare(runs, read_rows)[0]


@seeded
@given(st.floats(0, 3), st.lists(st.floats(0, 0.3), max_size=3))
def test_an_error_differs_only_past_its_floor_and_every_control(error, controls):
    row = loss_row(error, controls=tuple(map(off_by, controls)))
    assert row.limit == pytest.approx(max([FLOOR, *(CONTROL_MULTIPLE * c for c in controls)]))
    assert (row.status is Status.DIFFERS) == (row.error > row.limit)
    is_open = FLOOR < row.error <= row.limit and row.limit >= 0.5
    assert (row.status is Status.INCONCLUSIVE) == is_open


@pytest.mark.parametrize("field", ["controls", "retries", "with_choices", "repeat", "coarse"])
def test_a_run_that_broke_excuses_nothing(field):
    error = 0.0 if field in ("retries", "with_choices") else 5.0
    broken = off_by(error, crash=Crash(step=1, kind="Error", message="", site=LINE))
    value = {"controls": (broken,), "retries": (broken,), "with_choices": (broken, run())}
    assert loss_row(0.3, **{field: value.get(field, broken)}).status is Status.DIFFERS


def test_an_error_that_a_retry_does_not_show_was_bad_luck():
    assert loss_row(0.3, retries=(off_by(0.3), off_by(0.4))).status is Status.DIFFERS
    assert loss_row(0.3, retries=(off_by(0.3), off_by(0.01))).status is Status.OK


def test_near_ties_excuse_only_the_error_that_they_remove():
    tie = loss_row(0.3, with_choices=(off_by(0.3), off_by(0.3)))
    assert tie.status is Status.OK and judge([tie]).near_ties == [tie]
    assert loss_row(0.3, with_choices=(off_by(0.3), off_by(0.1))).status is Status.DIFFERS


def test_a_trial_convicts_an_error_that_the_controls_allow():
    allowed = loss_row(0.3, controls=(off_by(0.1),))
    assert allowed.status is Status.OK
    for left, status in (0.01, Status.DIFFERS), (0.2, Status.OK):
        trial = off_by(left)
        trial.plan = replace(trial.plan, in_fp32=(LINE,))
        row = loss_row(0.3, controls=(off_by(0.1),), trials={allowed.key: trial})
        assert (row.status, "model.py:7" in row.reason) == (status, status is Status.DIFFERS)


def test_a_trial_does_not_convict_what_near_ties_explain_too():
    runs = {"controls": (off_by(0.1),), "trials": {loss_row(0.3).key: off_by(0.01)}}
    for left, status in (0.01, Status.OK), (0.29, Status.DIFFERS):
        assert loss_row(0.3, with_choices=(off_by(left), run()), **runs).status is status


def test_the_first_loss_has_a_tighter_limit_than_a_curve_that_drifts():
    runs = Runs(mixed=run((1.2, 1.0)), reference=run(), controls=(off_by(0.1),))
    (fault,) = judge(compare(runs, loss_rows)).faults
    assert fault.subject.name == "the first loss"


def test_a_tolerance_replaces_the_floor_and_the_controls():
    assert loss_row(0.01, loss_tolerance=0.001, controls=(off_by(1),)).status is Status.DIFFERS
    assert loss_row(0.9, loss_tolerance=1.0).status is Status.OK


@pytest.mark.parametrize("expected", [(0, 1, 2, 3), (-1, 0, 1, 2), (1e-9, 2e-9, 1e-9, 3e-9)])
def test_a_series_is_compared_however_near_zero_it_is(expected):
    assert logged_row([1.4 * x for x in expected], expected).status is Status.DIFFERS
    assert logged_row([1.01 * x for x in expected], expected).status is Status.OK


def test_one_wrong_step_of_a_series_counts():
    assert logged_row((1, 1, 9, 1, 1), (1,) * 5).status is Status.DIFFERS


def test_a_value_that_fp32_does_not_repeat_is_listed_unless_the_loss_does_not_repeat_either():
    time = logged_row((3, 3), (1, 1), repeat=run(logged=(1.1, 0.9)))
    assert time.status is Status.NOT_COMPARED and "two FP32 runs" in time.why_not
    assert judge([time]).not_compared == [time]
    assert logged_row((3, 3), (1, 1), repeat=run((1, 2), (1.1, 0.9))).status is Status.DIFFERS


def test_a_value_that_is_only_fp32s_noise_is_listed():
    noise = logged_row((1e-3, 2e-3), (1e-8, -1e-8), coarse=run(logged=(9e-8, 5e-8)))
    assert noise.status is Status.NOT_COMPARED
    small = logged_row((1e-3, 2e-3), (1e-8, -1e-8), coarse=run(logged=(1e-8, -1e-8)))
    assert small.status is Status.DIFFERS


def test_a_value_that_the_reference_lacks_is_listed():
    assert "does not read it" in logged_row((1, 1), ()).why_not


def test_a_nan_loss_is_a_row_that_only_a_broken_reference_sets_aside():
    nan = run(not_finite=NotFinite(step=1, what="loss", value=float("nan")))
    (row,) = compare(Runs(mixed=nan, reference=run(), controls=(nan,)), ending_rows)
    assert (row.test, row.status) == (table.Test.NON_FINITE, Status.DIFFERS)
    assert row.reason == "The loss is NaN at step 1 (FP32 gives 1)."
    assert compare(Runs(mixed=nan, reference=nan), ending_rows)[0].status is Status.NOT_COMPARED


@pytest.mark.parametrize("batch, status", [(16, Status.OK), (4, Status.DIFFERS)])
def test_one_output_for_each_example_has_one_limit(batch, status):
    def wrong_in(example):
        values = {f"output[{n}]": observe_number(1.2 if n == example else 1.0) for n in range(16)}
        observed = {Key(Kind.OUTPUT, name, 0): value for name, value in values.items()}
        return replace(run([1.0]), observed=observed, batch_shape=(batch,))

    runs = Runs(mixed=wrong_in(3), reference=wrong_in(None), controls=(wrong_in(9),))
    rows = [row for row in compare(runs, output_rows) if row.error]
    assert [(row.subject.name, row.status) for row in rows] == [("output[3]", status)]

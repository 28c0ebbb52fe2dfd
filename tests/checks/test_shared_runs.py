"""Runs that another run makes needless are not made."""

from unittest import mock

import pytest
from checking import write_model

import ampcheck
from ampcheck.drivers.loop import Loop
from ampcheck.hardware.modes import MODES

MAGNIFYING = """
    def make_model():
        layers = [(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(12)]
        return nn.Sequential(*(nn.Sequential(*each) for each in layers), nn.Linear(16, 4))
"""
"""Healthy, but its rounding adds up far past the floors, as in any deep BatchNorm network."""


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("case"), MAGNIFYING)
    checks = ["parity", "gradients"]
    with mock.patch.object(Loop, "run", autospec=True, side_effect=Loop.run) as run:
        report = ampcheck.check(path, profiles="a100", checks=checks, steps=6)
    assert {result.outcome for result in report.results} == {"passed"}
    return [call.args[2] for call in run.call_args_list]


def test_bf16_needs_no_whole_control_where_fp16s_explains_its_errors(plans):
    whole = {plan.perturbation for plan in plans if plan.perturbation and plan.steps == 6}
    assert whole == {MODES["fp16"].epsilon}


def test_a_whole_control_serves_for_its_first_step_too(plans):
    controls = [plan for plan in plans if plan.perturbation and not plan.weights]
    starts = [(plan.perturbation, plan.repeat) for plan in controls]
    assert {plan.steps for plan in controls} == {1, 6} and len(starts) == len(set(starts))


def test_a_module_that_cannot_account_for_an_error_is_not_shadowed_line_by_line(plans):
    tried = [plan for plan in plans if plan.in_fp32]
    assert tried and not any(plan.inspection for plan in tried)

"""A limit that the user set is enforced, or else reported."""

import pytest
from checking import examine, write_model

LIMITS = [
    ("memory", {"max_memory_mib": 1000}),
    ("memory", {"max_memory_ratio": 2}),
    ("speed", {"min_speedup": 1.0}),
    ("tensor_cores", {"min_tensor_core_share": 0.5}),
]
UNTRACEABLE = """
    def compute_loss(model, batch):
        raise RuntimeError("x must be a CUDA tensor")
"""
RAISES_ONLY_WHEN_TRACED = """
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as modes

    def compute_loss(model, batch):
        is_traced = any(type(mode).__name__ == "Recorder" for mode in modes())
        assert not (is_traced and torch.is_autocast_enabled("cuda"))
        return F.cross_entropy(model(batch[0]), batch[1])
"""


def unchecked(verdict):
    return [finding for finding in verdict.findings if finding.code == "limit-not-checked"]


@pytest.mark.parametrize("changes", [UNTRACEABLE, RAISES_ONLY_WHEN_TRACED], ids=["cuda", "raises"])
@pytest.mark.parametrize(("check", "limit"), LIMITS)
def test_a_limit_on_a_figure_that_cannot_be_had_is_an_error(tmp_path, changes, check, limit):
    verdict = examine(write_model(tmp_path, changes), "bf16", checks=[check], **limit)[check]
    assert verdict.outcome == "error" and f"You set {next(iter(limit))}" in verdict.reason


@pytest.mark.parametrize(
    ("check", "limit", "profile", "mode", "outcome"),
    [
        (*LIMITS[0], "t4", "bf16", "skipped"),
        (*LIMITS[2], "gtx1080ti", "fp16", "xfailed"),
        (*LIMITS[2], "a100", "fp32", "passed"),
        (*LIMITS[3], "cpu", "bf16", "skipped"),
    ],
)
def test_a_limit_that_does_not_apply_is_a_warning(tmp_path, check, limit, profile, mode, outcome):
    path = write_model(tmp_path)
    verdict = examine(path, mode, profile, [check], **limit)[check]
    [finding] = unchecked(verdict)
    assert (verdict.outcome, finding.severity) == (outcome, "warning")
    assert next(iter(limit)) in finding.message
    assert not unchecked(examine(path, mode, profile, [check])[check])


def test_a_limit_that_was_enforced_adds_nothing_and_the_warning_can_be_accepted(tmp_path):
    path, settings = write_model(tmp_path), {"checks": ["memory"], "max_memory_mib": 1000}
    assert not unchecked(examine(path, "bf16", "a100", **settings)["memory"])
    accepted = examine(path, "bf16", "t4", ignore={"limit-not-checked": "known"}, **settings)
    assert [finding.severity for finding in unchecked(accepted["memory"])] == ["info"]

"""The warning for a step that needs more memory with AMP than without."""

import pytest
from checking import examine, marked_lines, write_model

from ampcheck import virtual_gpu

pytestmark = pytest.mark.usefixtures("virtual_gpus_are_detected")

WIDE = """
    def make_data():
        return list(torch.randn(2, {rows}, 512))
"""
UNCACHED = """
    def make_model():
        return nn.Linear(512, 512)

    def compute_loss(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=FIXED):
            for _ in range(40):
                x = model(x).tanh()  # fault
        return x.float().mean()
"""
FROZEN = """
    def make_model():
        return nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512).requires_grad_(FIXED))

    def compute_loss(model, x):
        x = model[0](x)
        for _ in range(40):
            x = model[1](x).tanh()  # fault
        return x.float().mean()
"""
SHARED_INPUT = """
    def make_model():
        return nn.ModuleList(nn.Linear(512, 8) for _ in range(20))

    def compute_loss(model, x):
        x = x.bfloat16() if FIXED and torch.is_autocast_enabled(x.device.type) else x
        heads = [head(x) for head in model]  # fault
        return sum(heads).float().mean()
"""


def warnings_of(path, profile):
    verdict = examine(path, "bf16", profile, ["memory"])["memory"]
    assert verdict.outcome == "passed"
    return [finding for finding in verdict.findings if finding.code == "more-memory"]


@pytest.mark.parametrize(("profile", "how"), [("a100", "(estimated)"), ("cpu", "(measured)")])
@pytest.mark.parametrize(
    ("changes", "rows", "cause"),
    [
        (UNCACHED, 8, "weights are cast again at each use"),
        (FROZEN, 8, "weights are cast again at each use"),
        (SHARED_INPUT, 1024, "casts of activations"),
    ],
    ids=["uncached", "frozen", "shared input"],
)
def test_the_largest_cause_is_named_with_its_line(tmp_path, changes, rows, cause, profile, how):
    changes += WIDE.format(rows=rows)
    path = write_model(tmp_path, changes)
    [finding] = warnings_of(path, profile)
    assert (finding.severity, {finding.line}) == ("warning", marked_lines(path))
    assert cause in finding.message and f"{how}. The largest" in finding.message
    assert not warnings_of(write_model(tmp_path, changes, fixed=True), profile)


def test_a_peak_from_the_allocator_gets_its_cause_from_the_trace(tmp_path):
    path = write_model(tmp_path, UNCACHED + WIDE.format(rows=8))
    with virtual_gpu("a100"):
        [finding] = warnings_of(path, "detected")
    assert "(measured). The largest" in finding.message and finding.line in marked_lines(path)


def test_a_few_kilobytes_more_are_not_worth_a_warning(tmp_path):
    changes = (UNCACHED + WIDE.format(rows=8)).replace("512", "64")
    verdict = examine(write_model(tmp_path, changes), "bf16", "cpu", ["memory"])["memory"]
    assert verdict.metrics["peak_mib"] > 2 * verdict.metrics["baseline_peak_mib"]
    assert not verdict.findings

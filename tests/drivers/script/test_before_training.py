"""What a script computes before its first step."""

import pytest
from scripting import LOOP, account

from ampcheck.virtual.autocast import cache_keeps_gradients


@pytest.mark.parametrize(("louder", "outcome"), [(1e6, "failed"), (1, "passed")])
def test_a_validation_before_the_first_step_is_seen(project, louder, outcome):
    project.write(f"""
        with torch.no_grad():
            print(forward((x[:32] * {louder}, next(iter(loader))[1])).item())
        for batch in loader:
            step(batch)
    """)
    verdict = project.verdict("runs")
    assert verdict.outcome == outcome
    if outcome == "failed":
        assert verdict.reason.startswith("Before training")
        assert verdict.findings[0].code == "forward-overflow"


@pytest.mark.parametrize(("spoilt", "check"), [("* 3e5", "runs"), ("/ (x * 3e5)", "parity")])
def test_features_that_overflowed_before_training_are_traced_to_their_line(project, spoilt, check):
    project.write(f"""
        x = torch.randn(32, 16, device="cuda").abs().add(1).half()
        features = (x {spoilt}).float() * 3e5 + x  # fault
        for _, labels in loader:
            step((features, labels))
    """)
    cause = project.verdict(check).findings[0]
    assert (cause.code, cause.line) == ("forward-overflow", project.marked_line())


SAMPLING = """
for inputs, labels in loader:
    with torch.autocast("cuda"):
        with torch.no_grad():
            model(inputs.cuda())  # As a policy samples before it learns.
        loss = F.cross_entropy(model(inputs.cuda()), labels.cuda())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.skipif(not cache_keeps_gradients(), reason="In this torch, the script is at fault.")
def test_a_pass_without_gradients_before_the_first_step_raises_no_alarm(project, tmp_path):
    project.write(SAMPLING)
    assert project.verdict("gradients", steps=12).outcome == "passed"
    assert "bf16" not in account(tmp_path, LOOP + SAMPLING)
